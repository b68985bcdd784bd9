"""The base classes of passes and presets.

A pass is a frozen, keyword-only dataclass. Its fields are its options everywhere, its docstring
is its reference page, and its name is its class's name in snake case.
"""

from __future__ import annotations

import abc
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias, get_args

from graphrewrite.errors import UsageError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.context import Context

Guarantee: TypeAlias = Literal["exact", "inference", "approximate", "edit"]
"""From the strongest to the weakest."""


def check_rule_options(ops: Sequence[str], guarantee: Guarantee) -> None:
    if guarantee not in get_args(Guarantee):
        raise UsageError(
            f"A guarantee is one of {', '.join(get_args(Guarantee))}, not {guarantee!r}."
        )
    if not all(isinstance(op, str) for op in ops):
        raise UsageError("A rule names its ops, as in @rule('Neg'); for all ops, write @rule().")


def snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()


class Step:
    """Anything that can stand in a pipeline."""

    name: ClassVar[str]
    """Its name in a pipeline: that of the class, in snake case."""
    guarantee: ClassVar[Guarantee] = "exact"
    """`exact`: the same values, and still trainable. `inference`: the same signature outputs up
    to float rounding. `approximate`: the same interface, with values that move by a stated amount.
    `edit`: another interface or meaning, because the user asked."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in cls.__dict__:
            cls.name = snake_case(cls.__name__)

    def __str__(self) -> str:
        """The step as pipeline text, without the options that have their defaults."""
        given = [(option, getattr(self, option.name)) for option in options_of(type(self))]
        listed = ", ".join(f"{o.name}={value!r}" for o, value in given if not _is_default(o, value))
        return f"{self.name}({listed})" if listed else self.name


class ModelPass(Step, abc.ABC):
    """A pass that works across the graphs of a model."""

    @abc.abstractmethod
    def run(self, model: Model, ctx: Context) -> None:
        """Edits the model in place."""


class GraphPass(Step, abc.ABC):
    """A pass that is run on the top graph and on every function, those that it adds included."""

    @abc.abstractmethod
    def run(self, graph: Graph, ctx: Context) -> None:
        """Edits one graph in place."""


Pass: TypeAlias = ModelPass | GraphPass


class Preset(Step, abc.ABC):
    """A named pipeline. It is defined by what it promises, so its steps may grow."""

    @abc.abstractmethod
    def steps(self) -> Sequence[Step]:
        """The passes, presets and `UntilStable` groups to run, in order."""


@dataclasses.dataclass(frozen=True)
class UntilStable(Step):
    """Repeats passes that feed each other until none of them changes anything.

    After `max_rounds` it goes on with the pipeline, and warns of the passes that still do.
    """

    passes: Sequence[Pass]
    """The passes of one round, in order."""
    max_rounds: int = 20
    """How often each pass may run."""


def passes_in(steps: Sequence[Step]) -> list[Pass]:
    """The passes in some steps, with presets expanded and repeated passes listed once."""
    passes: list[Pass] = []
    for step in steps:
        if isinstance(step, Preset):
            passes += passes_in(step.steps())
        elif isinstance(step, UntilStable):
            passes += step.passes
        elif isinstance(step, Pass):
            passes.append(step)
    return passes


def options_of(step: type[Step]) -> list[dataclasses.Field[Any]]:
    if not dataclasses.is_dataclass(step):
        return []
    return [field for field in dataclasses.fields(step) if field.init]


def default_of(option: dataclasses.Field[Any]) -> Any:
    """An option's default, or `dataclasses.MISSING` if it must be given."""
    return option.default_factory() if callable(option.default_factory) else option.default


def _is_default(option: dataclasses.Field[Any], value: Any) -> bool:
    return repr(value) == repr(default_of(option))
