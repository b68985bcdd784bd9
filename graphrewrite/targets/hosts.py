"""What stops a model on one host with a CPU, or with a CPU and a GPU."""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite import ops
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.kernels import missing_kernel
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.errors import UsageError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ir.types.devices import Device, parse_device
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime import kernels
from graphrewrite.targets.obstacles import CallPaths, Obstacle
from graphrewrite.targets.xla_modules import program_obstacles
from graphrewrite.transforms import cpu_limits

_LOCAL = Device(job="localhost", replica=0, task=0)


def obstacles_on_host(model: Model, device_type: str) -> list[Obstacle]:
    """The devices and kernels that `model` needs, and a host with such a device lacks."""
    if not kernels.has_kernels_for(device_type):
        raise UsageError(
            f"The installed TensorFlow was built without {device_type} kernels, so it cannot tell "
            "which ops have one."
        )
    return list(_Host(model, device_type).obstacles())


def _need_of(node: Node) -> tuple[str, str] | None:
    """What a product in lower precision needs of a CPU, and a pipeline that ends the need."""
    if node.op == "_QuantizedMatMul":
        slower = "can be hundreds of times slower than float32"
        return f"oneDNN's int8 product needs an x86 CPU with VNNI; on another it {slower}", ""
    if node.op == "XlaDotV2":
        return "TF Serving runs XLA's product only with --xla_cpu_compilation_enabled=true", ""
    if node.op in ops.CONTRACTIONS and node.attrs.get("T") is DType.BFLOAT16:
        message = "bfloat16 needs oneDNN and a CPU with AVX512-BF16 or AMX; on another it is slow"
        return message, "convert_precision(to='float32')"
    return None


class _Host:
    def __init__(self, model: Model, device_type: str) -> None:
        self._model, self._type = model, device_type
        self._shapes = Shapes(model, trust_batch_size=True)
        self._compiled = CallGraph.of(model).compiled_by_xla()
        # A session places the whole top graph, needed or not.
        self._paths = CallPaths(model, model.graph, device_type=device_type)
        signatures = model.signatures.values()
        outputs = [v for s in signatures for t in s.outputs.values() for v in t.values]
        needed = ancestors(value.node for value in (*outputs, *model.outputs))
        self._serving = set(CallPaths(model, needed, device_type=device_type).nodes)

    def obstacles(self) -> Iterator[Obstacle]:
        for node in self._paths.nodes:
            yield from self._of_device(node)
            yield from program_obstacles(node, self._type, self._paths)
            is_compiled = node.graph in self._compiled or "_xla_compile_id" in node.attrs
            if not is_compiled or not is_registered(node):
                yield from self._of_kernel(node)
            if self._type == "CPU" and node in self._serving and (need := _need_of(node)):
                yield self._paths.obstacle(node, *need, severity="warning")

    def _of_device(self, node: Node) -> Iterator[Obstacle]:
        device, report = parse_device(node.requested_device), self._paths.obstacle
        if not device:
            return
        address = Device(device.job, device.replica, device.task).completed_by(_LOCAL)
        if address != _LOCAL:
            yield report(node, f"it asks for {device}, which is another host", "clear_devices")
        elif device.type not in (None, "CPU", self._type):
            message = f"it asks for {device}, and so needs soft placement"
            yield report(node, message, "clear_devices")
        elif device.index:
            message = f"it asks for {device}, which a host may not have"
            yield report(node, message, "clear_devices", "warning")

    def _of_kernel(self, node: Node) -> Iterator[Obstacle]:
        report = self._paths.obstacle
        on_cpu = missing_kernel(node, "CPU")
        if self._type != "CPU":
            if not (lack := missing_kernel(node, self._type)):
                return
            requested = parse_device(node.requested_device) or Device()
            if on_cpu:
                pass
            elif requested.type == self._type:
                fix = f"clear_devices,set_device(device='{self._type}:0')"
                yield report(node, f"it asks for {requested}, but {lack}", fix)
            elif node in self._serving and not requested.type:
                yield report(node, f"it runs on the CPU, since {lack}", severity="warning")
        if on_cpu:
            yield report(node, on_cpu)
        elif (limit := cpu_limits.exceeded_limit(node, self._shapes.of)) is cpu_limits.GROUPS:
            message = "without XLA, a grouped convolution fails on CPU once its bias is fused in"
            yield report(node, message, "lower_grouped_convs")
        elif limit is cpu_limits.CHANNELS_FIRST:
            message = f"{node.op} has its channels first, which on CPU needs oneDNN"
            yield report(node, message, severity="warning")
        elif limit:
            yield report(node, f"{node.op} has {limit.description}, which its CPU kernel refuses")
