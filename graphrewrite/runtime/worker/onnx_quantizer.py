"""Lowers the precision of an ONNX file, with ONNX Runtime's tools. This code runs in the worker.

On an x86 CPU without VNNI, ONNX Runtime sums pairs of products in 16 bits, which can saturate. So
weights get 7 bits, unless a calibrated input is never negative and thus mostly near zero as uint8.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphrewrite.runtime.worker import quantizing
from graphrewrite.runtime.worker.messages import Array
from graphrewrite.runtime.worker.other_runtimes import decoded
from graphrewrite.runtime.worker.quantizing import Job, Layers, Method, Quantizer, SmallWeights
from graphrewrite.runtime.worker.sessions import Host

# The ops with weights, each with the axis of their output channels.
_CHANNEL_AXES = {
    "MatMul": -1,
    "Gemm": -1,
    "Einsum": -1,
    "Gather": 0,
    "Conv": 0,
    "ConvTranspose": 1,
    "LSTM": 1,
    "GRU": 1,
}
# These take part in int8 between convolutions. The later inputs of the second kind are options.
_JOINS = ("Add", "Concat")
_FOLLOWERS = ("AveragePool", "Clip", "GlobalAveragePool", "MaxPool", "Pad", "Relu", "Transpose")
_CALIBRATED_OPS = ["Conv", *_JOINS, *_FOLLOWERS]
_LEAST_PEAK = 1e-30  # For a row of zeros.
_AXES_AS_INPUT_OPSET = 18


class _File:
    """A model, with its float weights and the layers that have any."""

    def __init__(self, path: str, method: Method | None = None) -> None:
        import onnx

        self.model = onnx.load(path)
        self.graph = graph = self.model.graph
        self.weights = {t.name: t for t in graph.initializer if t.data_type == t.FLOAT}
        self.layers: dict[str, list[Any]] = {}
        """Nodes that share their weights are one layer, under the name of the first."""
        names: dict[str, str] = {}
        for node in graph.node:
            takes_any = method is Method.CALIBRATED and node.op_type == "Conv"
            if own := self.weights_of(node, 1 if takes_any else quantizing.MIN_WEIGHTS):
                self.layers.setdefault(names.setdefault(own[0], node.name), []).append(node)

    def weights_of(self, node: Any, least: int = quantizing.MIN_WEIGHTS) -> list[str]:
        count = 3 if node.op_type in ("LSTM", "GRU") else 2  # A bias comes after them.
        given = (self.weights.get(name) for name in node.input[:count])
        found = [t.name for t in given if t and len(t.dims) > 1 and np.prod(t.dims) >= least]
        return found if node.op_type in _CHANNEL_AXES else []

    def has_dynamic_kernel(self, nodes: list[Any]) -> bool:
        """A lookup has one too, but with a single scale for its whole table."""

        def fits(node: Any) -> bool:
            if node.op_type not in ("MatMul", "Gemm"):
                return bool(node.op_type == "LSTM")
            attrs, matrix = _attrs(node), self.weights.get(node.input[1])
            is_plain = all(attrs.get(key, 1) == 1 for key in ("alpha", "beta"))
            return bool(matrix and len(matrix.dims) == 2 and is_plain and not attrs.get("transA"))

        return len({node.op_type for node in nodes}) == 1 and all(map(fits, nodes))

    def array(self, name: str) -> Array:
        from onnx import numpy_helper

        return np.asarray(numpy_helper.to_array(self.weights[name]))

    def add_constant(self, name: str, array: Array) -> str:
        from onnx import numpy_helper

        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def set_nodes(self, nodes: Iterable[Any]) -> None:
        copies = [type(node).FromString(node.SerializeToString()) for node in nodes]
        self.graph.ClearField("node")
        self.graph.node.extend(copies)

    def store(self, small: Mapping[str, SmallWeights], *, is_folded: bool = True) -> None:
        """ONNX Runtime folds a Cast and a Mul as it loads, but computes with a DequantizeLinear."""
        from onnx import TensorProto
        from onnx.helper import make_node

        nodes = []
        for name, (values, scales, axis, zero) in small.items():
            _remove(self.graph.initializer, {name})
            stored = self.add_constant(f"{name}_{values.dtype}", values)
            if scales is None:
                nodes.append(make_node("Cast", [stored], [name], to=TensorProto.FLOAT))
                continue
            shape = [-1, *[1] * (values.ndim - axis - 1)] if is_folded else [-1][: len(scales) - 1]
            operands = [self.add_constant(f"{name}_scales", scales := scales.reshape(shape))]
            if is_folded:
                nodes.append(make_node("Cast", [stored], [f"{name}_cast"], to=TensorProto.FLOAT))
                nodes.append(make_node("Mul", [f"{name}_cast", *operands], [name]))
            else:
                zeros = self.add_constant(f"{name}_zero", np.full(scales.shape, zero, np.int8))
                nodes.append(
                    make_node("DequantizeLinear", [stored, *operands, zeros], [name], axis=axis)
                )
        self.set_nodes([*nodes, *self.graph.node])


def int8_methods(host: Host, path: str) -> list[Method]:
    """Products are best with dynamic ranges, but a convolution has no fast kernel for those."""
    has_convolutions = any(node.op_type == "Conv" for node in _File(path).graph.node)
    return [*[Method.CALIBRATED] * has_convolutions, Method.DYNAMIC]


def prepare(host: Host, job: Job) -> Layers:
    file = _File(job.path, job.method)
    if job.method is Method.TRAINED:
        trained = _trained_weights(file)
        untrained = (n for n, nodes in file.layers.items() if nodes[0].input[1] not in trained)
        return Layers(list(trained), dict.fromkeys(untrained, "it was not trained for 8 bits"))
    if job.method is Method.FLOAT16:
        return Layers(list(file.layers), {})
    if job.method is Method.CALIBRATED:
        _calibrate(job, {each.name for each in file.graph.input})
    computed = _convolutions(file, ()) if job.method is Method.CALIBRATED else {}
    stored = (n for n in file.layers.values() if not file.has_dynamic_kernel(n))
    stored = (nodes for nodes in stored if nodes[0].op_type != "Gather")
    bodies = (a.g for node in file.graph.node for a in node.attribute if a.HasField("g"))
    inner = (n.name for g in bodies for n in g.node if n.op_type in ("MatMul", "Gemm", "Conv"))
    left = dict.fromkeys(inner, "it is inside a loop or a branch")
    return Layers(list(file.layers), left, sum(nodes[0].name not in computed for nodes in stored))


def write(host: Host, job: Job, keep: Collection[str], output: str) -> None:
    import onnx

    file = _File(job.path, job.method)
    if job.method is Method.TRAINED:
        file.store(_trained_weights(file), is_folded=False)
        _round_before_activations(file)
    elif job.method is Method.FLOAT16:
        file.model = _in_float16(file, keep)
    else:
        convolutions = _convolutions(file, keep) if job.method is Method.CALIBRATED else {}
        lowered = [n for name, n in file.layers.items() if name not in {*keep, *convolutions}]
        dynamic = [node for nodes in lowered if file.has_dynamic_kernel(nodes) for node in nodes]
        stored = {
            name: quantizing.rounded_to_int8(file.array(name), _channel_axis(nodes[0]))
            for nodes in lowered
            if not file.has_dynamic_kernel(nodes)
            for name in file.weights_of(nodes[0])
        }
        names = {node.name for node in dynamic}
        weights = {name for node in dynamic for name in file.weights_of(node)} - stored.keys()
        _scale_rows(file, names)
        file.store(stored)
        if convolutions:
            file.model = _with_calibrated(file.model, list(convolutions), job)
        if weights:
            file.model = _with_dynamic(file.model, weights, job.folder)
    onnx.save(file.model, output)


def store_small(host: Host, path: str, output: str) -> None:
    import onnx

    file = _File(path)
    small = {name: quantizing.without_loss(file.array(name)) for name in file.weights}
    file.store({name: weights for name, weights in small.items() if weights})
    onnx.save(file.model, output)


def _attrs(node: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}


def _channel_axis(node: Any) -> int:
    return 0 if _attrs(node).get("transB") else _CHANNEL_AXES[node.op_type]


def _remove(field: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(field))):
        if field[index].name in names:
            del field[index]


def _trained_weights(file: _File) -> dict[str, SmallWeights]:
    found = {}
    for node in (n for n in file.graph.node if n.op_type in ("Conv", "MatMul", "Gemm")):
        if node.input[1] in file.weights:
            array = file.array(node.input[1])
            small = quantizing.on_shifted_grid(array)
            found[node.input[1]] = small or quantizing.on_grid(array, _channel_axis(node))
    return {name: small for name, small in found.items() if small}


def _round_before_activations(file: _File) -> None:
    """A layer computes in int8 only if its result is rounded at once, or its range is the ReLU's.

    Rounding to the same grid before a clamp as after it changes nothing.
    """
    from onnx.helper import make_node
    from onnx.numpy_helper import to_array

    shifted = {t.name for t in file.graph.initializer if not t.dims and to_array(t).any()}
    grids = {
        node.input[0]: list(node.input[1:])
        for node in file.graph.node
        if node.op_type == "QuantizeLinear" and node.input[2:] and node.input[2] in shifted
    }
    readers = Counter(name for node in file.graph.node for name in node.input)
    readers.update(output.name for output in file.graph.output)
    nodes = []
    for node in file.graph.node:
        if node.op_type in ("Relu", "Clip") and (y := node.output[0]) in grids and readers[y] == 1:
            nodes.append(make_node("QuantizeLinear", [node.input[0], *grids[y]], [f"{y}_steps"]))
            nodes.append(make_node("DequantizeLinear", [f"{y}_steps", *grids[y]], [f"{y}_rounded"]))
            node.input[0] = f"{y}_rounded"
        nodes.append(node)
    file.set_nodes(nodes)


def _in_float16(file: _File, keep: Collection[str]) -> Any:
    from onnx import TensorProto
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    layers = {node.name: name for name, nodes in file.layers.items() for node in nodes}
    nodes = [node.name for node in file.graph.node]
    owners = quantizing.owners([(layers.get(name, name), name in layers) for name in nodes])
    blocked = [node for node, owner in zip(nodes, owners, strict=True) if owner in keep]
    model = convert_float_to_float16(file.model, keep_io_types=True, node_block_list=blocked)
    # It rounds to float16 even between two nodes that stay in float32.
    own = set(nodes)
    casts = [n for n in model.graph.node if n.op_type == "Cast" and n.name not in own]
    sources = {n.output[0]: n.input[0] for n in casts if _attrs(n)["to"] == TensorProto.FLOAT16}
    for cast in casts:
        cast.input[0] = sources.get(cast.input[0], cast.input[0])
    OnnxModel(model).topological_sort()  # It puts its casts last.
    return model


def _convolutions(file: _File, keep: Collection[str]) -> dict[str, None]:
    """The names of the convolutions to lower, and of the nodes that only pass their results on."""
    lowered = (node for name, nodes in file.layers.items() if name not in keep for node in nodes)
    names = {node.name for node in lowered if node.op_type == "Conv"}
    found: dict[str, None] = {}
    results: set[str] = set()
    for node in file.graph.node:
        data = node.input[:1] if node.op_type in _FOLLOWERS else node.input
        if node.name in names or (
            node.op_type in (*_JOINS, *_FOLLOWERS) and results.issuperset(data)
        ):
            found[node.name] = None
            results.update(node.output)
    return found


def _calibrate(job: Job, inputs: Collection[str]) -> None:
    from onnxruntime.quantization import create_calibrator

    augmented = job.folder / "augmented.onnx"
    calibrator = create_calibrator(Path(job.path), _CALIBRATED_OPS, str(augmented))
    calls = ({k: decoded(x) for k, x in call.items() if k in inputs} for call in job.read_calls())
    calibrator.collect_data(SimpleNamespace(get_next=lambda: next(calls, None)))
    (job.folder / "ranges").write_bytes(pickle.dumps(calibrator.compute_data()))
    augmented.unlink()


def _with_calibrated(model: Any, nodes: list[str], job: Job) -> Any:
    """`quantize_static` would calibrate again for each choice of layers."""
    from onnxruntime.quantization import QDQQuantizer, QuantType

    ranges = pickle.loads((job.folder / "ranges").read_bytes())
    convolutions = (n for n in model.graph.node if n.op_type == "Conv" and n.name in nodes)
    signed = (n for n in convolutions if ranges[n.input[0]].range_value[0] < 0)
    narrow = {node.input[1]: [{"axis": 0, "reduce_range": True}] for node in signed}
    return QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=ranges,
        nodes_to_quantize=nodes,
        nodes_to_exclude=[],
        op_types_to_quantize=_CALIBRATED_OPS,
        extra_options={"TensorQuantOverrides": narrow},
    ).quantize_model()


def _scale_rows(file: _File, names: Collection[str]) -> None:
    """Divides each row of a product's input by its peak, and multiplies the result by that.

    ONNX Runtime takes one range for a whole tensor, in which a large row costs the others their
    digits.
    """
    from onnx.helper import make_node

    opset = next(each.version for each in file.model.opset_import if not each.domain)
    nodes, scaled = [], set()
    for node in file.graph.node:
        if node.name not in names or node.op_type not in ("MatMul", "Gemm"):
            nodes.append(node)
            continue
        x, y, bias = node.input[0], node.output[0], node.input[2:]
        if x not in scaled:
            scaled.add(x)
            least = file.add_constant(f"{x}_least", np.array(_LEAST_PEAK, np.float32))
            reduced, axes = [f"{x}_abs"], {"axes": [-1]}
            if opset >= _AXES_AS_INPUT_OPSET:
                reduced.append(file.add_constant(f"{x}_axes", np.array(axes.pop("axes"), np.int64)))
            nodes += [
                make_node("Abs", [x], [f"{x}_abs"]),
                make_node("ReduceMax", reduced, [f"{x}_max"], **axes),
                make_node("Max", [f"{x}_max", least], [f"{x}_peaks"]),
                make_node("Div", [x, f"{x}_peaks"], [f"{x}_rows"]),
            ]
        node.input[0], node.output[0] = f"{x}_rows", f"{y}_rows"
        del node.input[2:]
        nodes += [node, make_node("Mul", [f"{y}_rows", f"{x}_peaks"], [f"{y}_sums" if bias else y])]
        nodes += [make_node("Add", [f"{y}_sums", *bias], [y])] if bias else []
    file.set_nodes(nodes)


def _with_dynamic(model: Any, weights: Collection[str], folder: Path) -> Any:
    """All other weights are inputs meanwhile, which the quantizer neither takes nor copies."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph, source, result = model.graph, folder / "source.onnx", folder / "result.onnx"
    others = onnx.GraphProto()
    others.initializer.extend(
        t for t in graph.initializer if t.data_type == t.FLOAT and t.name not in weights
    )
    names = {tensor.name for tensor in others.initializer}
    _remove(graph.initializer, names)
    graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in others.initializer
    )
    onnx.save(model, source)
    readers = [n.name for n in graph.node if any(name in weights for name in n.input)]
    quantize_dynamic(
        *(source, result, ["MatMul", "LSTM"]),
        per_channel=True,
        reduce_range=True,
        # It turns a Gemm into a MatMul with that suffix.
        nodes_to_quantize=[*readers, *(f"{name}_MatMul" for name in readers)],
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    model = onnx.load(result)
    _remove(model.graph.input, names)
    model.graph.initializer.extend(others.initializer)
    return model


QUANTIZER = Quantizer(int8_methods, prepare, write, store_small)
