"""What a worker process is asked to do, and the ways in which it can fail."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy.typing as npt

from graphrewrite.errors import Error

Array: TypeAlias = npt.NDArray[Any]
"""A tensor's value. Strings are `bytes` in an array of objects."""


class Loader(enum.Enum):
    """The ways to load a model. Results name a loader by its value."""

    SESSION = "Session"
    OBJECTS = "tf.saved_model.load"
    META_GRAPH = "import_meta_graph"
    GRAPH_DEF = "import_graph_def"
    OTHER_RUNTIME = "its own runtime"  # Of an ONNX or TFLite file, for timing.

    @property
    def title(self) -> str:
        """The loader as the subject of a sentence."""
        return "the Session loader" if self is Loader.SESSION else self.value


@dataclass(frozen=True, kw_only=True)
class Load:
    """A request to load a model."""

    loader: Loader
    path: str  # A SavedModel's folder, or a binary file.
    tags: tuple[str, ...] = ()
    holds_meta_graph: bool = False
    soft_placement: bool = False
    clear_devices: bool = False
    optimize: bool = True
    # Graph files have no loader that initializes them, so these steps follow the import.
    variables: Mapping[str, Array] = field(default_factory=dict)
    initializers: tuple[tuple[str, ...], ...] = ()  # Each group of nodes is one run.
    initializer_feeds: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class TensorKey:
    """One dense tensor of an interface, as each kind of loader addresses it."""

    tensor: str
    key: str
    component: int = 0  # Its position in a sparse or other composite tensor.
    suffix: str = ""  # What a loaded signature's keyword for that component adds to the key.


@dataclass(frozen=True, kw_only=True)
class Run:
    """A request to call the loaded model."""

    signature: str | None
    feeds: Mapping[TensorKey, Array]
    fetches: tuple[TensorKey, ...]
    targets: tuple[str, ...] = ()
    time_limit: float | None = None  # Seconds after which a session cancels the run.
    checks_shapes: bool = True  # TF Serving does not compare a feed with its declared shape.
    max_elements: int | None = None  # Of all results together. More are rejected.


class Rejected(Error):
    """TensorFlow raised an error. The worker can go on."""


class Cancelled(Rejected):
    """A run reached its own time limit."""


class Crashed(Error):
    """The worker process died."""


class Stopped(Error):
    """The worker process was ended from outside: by the time limit or by the system."""


class Killed(Stopped):
    """The system ended the worker process, as it does when memory runs out."""
