"""Loads and runs models. This code runs in the worker process."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from graphrewrite.runtime import tf_import
from graphrewrite.runtime.worker.messages import Array, Cancelled, Load, Loader, Rejected, Run

# Enough for the devices that models name. Soft placement covers any beyond these.
_LOGICAL_CPUS = 8


class Host:
    """Holds one loaded model at a time."""

    def __init__(self) -> None:
        tf = tf_import.tensorflow()
        cpus = [tf.config.LogicalDeviceConfiguration()] * _LOGICAL_CPUS
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
        # On a GPU, float32 would otherwise be rounded far more coarsely than any tolerance allows.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        self._model: SessionModel | _ObjectModel | None = None

    def device_types(self) -> frozenset[str]:
        """The types of this machine's devices, such as `CPU`."""
        devices = tf_import.tensorflow().config.list_physical_devices()
        return frozenset(device.device_type for device in devices)

    def load_op_library(self, path: str) -> None:
        """Registers the custom ops of a shared library."""
        tf_import.load_op_library(path)

    def encode_image(self, pixels: Array, codec: str) -> bytes:
        """A JPEG or PNG file."""
        io = tf_import.tensorflow().io
        return {"jpeg": io.encode_jpeg, "png": io.encode_png}[codec](pixels).numpy()

    def load(self, load: Load) -> None:
        """Loads a model in place of the one before."""
        self.unload()
        self._model = (_ObjectModel if load.loader is Loader.OBJECTS else SessionModel)(load)

    def unload(self) -> None:
        """Frees the loaded model, if any."""
        if isinstance(self._model, SessionModel):
            self._model.close()
        self._model = None

    def run(self, run: Run) -> list[Array]:
        """The values of a request's fetches."""
        assert self._model is not None
        results = [as_array(value) for value in self._model.run(run)]
        if run.max_elements and (count := sum(each.size for each in results)) > run.max_elements:
            raise Rejected(f"its results have {count:,} elements")
        return results

    def read_variable(self, name: str) -> Array:
        """The value of a variable of a model in a session."""
        assert isinstance(self._model, SessionModel)
        return as_array(self._model.read_variable(name))


class SessionModel:
    """A model in a `Session`, loaded as a SavedModel or imported from a graph file."""

    def __init__(self, load: Load) -> None:
        tf = tf_import.tensorflow()
        self.session = tf.compat.v1.Session(graph=tf.Graph(), config=_config(load))
        self._reads: dict[str, Any] = {}
        with contextlib.ExitStack() as on_failure, self.session.graph.as_default():
            on_failure.callback(self.close)
            if load.loader is Loader.SESSION:
                tf.compat.v1.saved_model.load(
                    self.session, list(load.tags), load.path, clear_devices=load.clear_devices
                )
            else:
                _import_graph(load)
                self._assign(load)
                for names in load.initializers:
                    operations = [self._operation(name) for name in names]
                    self.session.run(operations, dict(load.initializer_feeds))
            # Placement waits for the first run, and its errors belong to the load.
            self.session.run(tf.no_op())
            on_failure.pop_all()

    def close(self) -> None:
        """Frees the session's resources."""
        self.session.close()

    def run(self, run: Run) -> list[Any]:
        """The values of a request's fetches."""
        tf = tf_import.tensorflow()
        tensor = self.session.graph.get_tensor_by_name
        fetches = [tensor(address.tensor) for address in run.fetches]
        targets = [self._operation(name) for name in run.targets]
        feeds = {address.tensor: value for address, value in run.feeds.items()}
        if not run.checks_shapes:
            # Only Python checks them. A callable would not either, but is optimized anew.
            by_tensor = {tensor(name).ref(): value for name, value in feeds.items()}
            computed = {each.name: each for each in fetches if each.name not in feeds}
            values = self.session._do_run(
                None, targets, [*computed.values()], by_tensor, None, None
            )
            known = feeds | dict(zip(computed, values, strict=True))
            return [known[each.name] for each in fetches]
        options = tf.compat.v1.RunOptions(timeout_in_ms=int((run.time_limit or 0) * 1000))
        values, _ = self.session.run((fetches, targets), feeds, options=options)
        return values

    def read_variable(self, name: str) -> Any:
        """The value of a resource variable or a reference variable."""
        if name not in self._reads:
            op = self._operation(name)
            self._reads[name] = op.outputs[0]
            if op.type == "VarHandleOp":
                with self.session.graph.as_default():
                    read = tf_import.tensorflow().raw_ops.ReadVariableOp
                    self._reads[name] = read(resource=op.outputs[0], dtype=op.get_attr("dtype"))
        return self.session.run(self._reads[name])

    def _assign(self, load: Load) -> None:
        tf = tf_import.tensorflow()
        assignments, feeds = [], {}
        for name, value in load.variables.items():
            op = self._operation(name)
            source = tf.compat.v1.placeholder(op.get_attr("dtype"))
            feeds[source] = value
            if op.type == "VarHandleOp":
                assignment = tf.raw_ops.AssignVariableOp(resource=op.outputs[0], value=source)
            else:
                ref = op.outputs[0]
                assignment = tf.raw_ops.Assign(ref=ref, value=source, validate_shape=False).op
            assignments.append(assignment)
        if assignments:
            self.session.run(assignments, feeds)

    def _operation(self, name: str) -> Any:
        return self.session.graph.get_operation_by_name(name)


class _ObjectModel:
    def __init__(self, load: Load) -> None:
        # The signatures hold their variables weakly, so the root has to stay.
        self._root = tf_import.tensorflow().saved_model.load(load.path, tags=list(load.tags))

    def run(self, run: Run) -> list[Any]:
        tf = tf_import.tensorflow()
        if run.signature not in self._root.signatures:
            raise Rejected(f"the loaded object has no signature {run.signature!r}")
        function = self._root.signatures[run.signature]
        arguments = {
            address.key + address.suffix: tf.constant(value) for address, value in run.feeds.items()
        }
        results = function(**arguments)
        return [
            tf.nest.flatten(results[address.key], expand_composites=True)[address.component].numpy()
            for address in run.fetches
        ]


def _config(load: Load) -> Any:
    v1 = tf_import.tensorflow().compat.v1
    config = v1.ConfigProto(
        allow_soft_placement=load.soft_placement, device_count={"CPU": _LOGICAL_CPUS}
    )
    config.gpu_options.allow_growth = True
    if not load.optimize:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return config


def _import_graph(load: Load) -> None:
    v1 = tf_import.tensorflow().compat.v1
    data = Path(load.path).read_bytes()
    meta_graph = v1.MetaGraphDef.FromString(data) if load.holds_meta_graph else None
    graph_def = v1.GraphDef.FromString(data) if meta_graph is None else meta_graph.graph_def
    for node in graph_def.node if load.clear_devices else ():
        node.ClearField("device")
    if load.loader is Loader.META_GRAPH:
        v1.train.import_meta_graph(meta_graph)
    else:
        v1.import_graph_def(graph_def, name="")


def as_array(value: Any) -> Array:
    # NumPy's own string type would drop trailing zero bytes.
    array = np.asarray(value, dtype=object if isinstance(value, bytes) else None)
    # Quantized types are records with one integer field.
    return array[array.dtype.names[0]] if array.dtype.names else array


def as_rejection(error: Exception) -> Rejected:
    """TensorFlow's error without the stack traces and node dumps that surround its cause."""
    if isinstance(error, Rejected):
        return error
    text = str(getattr(error, "message", None) or error)
    # A saver blames the checkpoint for whatever goes wrong in a session's first run.
    text = text.rpartition("Original error:")[2]
    text = text.partition("Original stack trace for")[0].replace("Graph execution error:", "")
    text = re.sub(r"Detected at node .*? defined at \(most recent call last\):\n", "", text)
    text = re.sub(r'(?m)^\s*File ".*\n(    .*\n)*|^<stack traces unavailable>', "", text)
    text = re.sub(r"\[\[.*?\]\]", "", text) if "Node: '" in text else text
    text = re.sub(r"\{\{(?:function_)?node (.*?)\}\}", r"\1", text)
    text = " ".join(text.split())
    message = f"{type(error).__name__}: {text[:400]}{'...' if len(text) > 400 else ''}"
    is_deadline = isinstance(error, tf_import.tensorflow().errors.DeadlineExceededError)
    return Cancelled(message) if is_deadline else Rejected(message)
