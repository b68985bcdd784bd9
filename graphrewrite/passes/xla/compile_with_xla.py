"""The pass that hands parts of a model to XLA."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from graphrewrite import (
    Call,
    Context,
    DType,
    Function,
    Graph,
    Guarantee,
    Model,
    ModelPass,
    Node,
    UsageError,
    ancestors,
    ops,
)
from graphrewrite.display import counted
from graphrewrite.errors import suggestion
from graphrewrite.ir.types.attr_names import MUST_COMPILE, NO_INLINE
from graphrewrite.ir.types.shapes import are_compatible
from graphrewrite.passes.xla._compilable import Compilable
from graphrewrite.passes.xla.form_xla_clusters import FormXlaClusters
from graphrewrite.transforms.regions import outline, outputs_by_signature, regions_of, up_to_feeds

_HEAVY_OPS = ops.CONTRACTIONS | ops.WHILES
_WORTH_A_REASON = ("BlockLSTM", "BlockLSTMV2", "GatherV2", "ResourceGather")
# In a loop's body, Grappler would make a _FusedMatMul or the like of these, which XLA rejects.
_FUSED_IF_PLACED = ops.CONTRACTIONS | ops.BIAS_ADDS


@dataclass(frozen=True, kw_only=True)
class CompileWithXla(ModelPass):
    """Has XLA compile signatures or loops, as far as it can.

    The nodes that XLA can compile move into calls that are marked as by `jit_compile=True`, and
    then into clusters as by `form_xla_clusters`. A cluster needs a loop, a matrix product or a
    convolution. Strings, tables, random numbers, assertions, writes to variables and ops whose
    shape depends on data stay outside. So do lookups such as embeddings, since XLA clamps indices
    that are out of range, and any loop that holds one. So does a loop whose counter moves by more
    than 1, which XLA can miscount, or that takes a variable from a second device. `strip_xla`
    undoes the pass.

    Each signature is first tried on a generated call, in a separate process. If XLA fails there,
    the model stays as it is, with a warning.

    XLA compiles again for each new input shape, and TensorFlow Serving runs it on CPU only with
    `--xla_cpu_compilation_enabled=true`. It suits small recurrent models at small batch sizes, and
    slows many others, so measure: `tune --allow_xla` does. Run it after `serve`.

    Options:
        signatures: The keys of the signatures to compile. By default all, and any other outputs.
        loops: Compile only the While nodes whose names match one of these patterns, such as '*'.
        except_ops: Op types that stay outside, such as 'DepthwiseConv2dNative', where TensorFlow's
            own kernel is faster.
        regions: Compile only the regions with these numbers. A region is what would become one
            call. They are numbered from 0, and the report counts them.
        form_clusters: Without it the marked calls stay where they are, which saves a call of a
            function for each.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    signatures: Sequence[str] = ()
    loops: Sequence[str] = ()
    except_ops: Sequence[str] = ()
    regions: Sequence[int] = ()
    form_clusters: bool = True

    def run(self, model: Model, ctx: Context) -> None:
        for key in self.signatures:
            if key not in model.signatures:
                hint = suggestion(key, model.signatures)
                raise UsageError(f"There is no signature '{key}'.{hint}")
        if failure := self._try(model, ctx):
            return ctx.warn(f"Nothing is compiled, since XLA then fails: {failure}")
        if not self._compile(model, ctx):
            return ctx.warn("Nothing was left that XLA can compile; the report gives the reasons.")
        return ctx.warn(
            "XLA compiles again for each new input shape, which can take seconds. On CPU, start "
            "TensorFlow Serving with --xla_cpu_compilation_enabled=true."
        )

    def _try(self, model: Model, ctx: Context) -> str | None:
        """How XLA fails on a compiled copy, if it does."""
        # Slow to import, and listing the passes imports this module.
        from graphrewrite.passes.xla._trial import failure_of

        trial = model.copy()
        is_compiled = self._compile(trial, Context(trial))
        return failure_of(trial, original=model, ctx=ctx) if is_compiled else None

    def _compile(self, model: Model, ctx: Context) -> bool:
        """Says whether it found anything to compile."""
        outputs = outputs_by_signature(model)
        compiler = _Compiler(self, ctx)
        compiler.run(model.graph, outputs, self.signatures or outputs)
        if absent := [n for n in self.regions if not 0 <= n < compiler.region_count]:
            found = counted(compiler.region_count, "region")
            raise UsageError(f"There is no region {absent[0]}: the model has {found}, from 0.")
        for graph in compiler.changed if self.form_clusters else ():
            FormXlaClusters().run(graph, ctx)
        return bool(compiler.changed)


class CompileWithoutTrial(CompileWithXla):
    """For `tune`, which runs the result itself and would otherwise compile everything twice."""

    name = CompileWithXla.name

    def _try(self, model: Model, ctx: Context) -> None:
        return None


class _Compiler:
    def __init__(self, options: CompileWithXla, ctx: Context) -> None:
        self._options, self._ctx = options, ctx
        self._compilable = Compilable(options.except_ops)
        self.region_count = 0
        self.changed: dict[Graph, None] = {}

    def run(self, top: Graph, outputs: dict[str, list[Node]], chosen: Collection[str]) -> None:
        """Compiles what the `chosen` lists of `outputs` need, in called functions too."""
        pending: list[tuple[Graph, dict[str, list[Node]], Collection[str]]]
        pending, seen = [(top, outputs, chosen)], set()
        while pending:
            for callee in self._visit(*pending.pop()):
                if callee not in seen:
                    seen.add(callee)
                    pending.append((callee, {"": [value.node for value in callee.results]}, [""]))

    def _visit(
        self, graph: Graph, outputs: dict[str, list[Node]], chosen: Collection[str]
    ) -> list[Function]:
        """Compiles within one graph, and returns the functions that it plainly calls."""
        if graph.has_v1_control_flow:
            self._ctx.skip(graph, "it has TF1 control flow; see raise_tf1_conds")
            self._ctx.count("graphs with TF1 control flow")
            return []
        needed = ancestors((node for key in chosen for node in outputs[key]), up_to_feeds)
        nodes = [node for node in graph.sorted() if node in needed]
        callees = list(filter(None, map(_plain_callee, nodes)))
        ends = {node for own in outputs.values() for node in own if not isinstance(graph, Function)}
        for cluster in regions_of(graph, self._candidates(nodes, ends), outputs):
            heavy = next((node for node in cluster if _is_heavy(node)), None)
            if heavy:
                number, self.region_count = self.region_count, self.region_count + 1
                self._ctx.count("regions")
                with self._ctx.attempt(heavy):
                    is_chosen = number in (self._options.regions or [number])
                    self._ctx.require(is_chosen, f"it is in region {number}, which is not chosen")
                    self._compile(cluster)
        return callees

    def _candidates(self, nodes: list[Node], outputs: set[Node]) -> set[Node]:
        if self._options.loops:
            chosen = ancestors(filter(self._is_chosen_loop, nodes), _along_tensor_lists)
            nodes = [node for node in nodes if node in chosen]
        candidates = set()
        for node in nodes:
            if node.op == "Const" or _plain_callee(node):
                continue
            obstacle = self._compilable.obstacle(node, is_output=node in outputs)
            if not (obstacle := obstacle or self._changing_shape(node)):
                candidates.add(node)
            elif _is_heavy(node) or node.op in _WORTH_A_REASON:
                self._ctx.skip(node, obstacle)
        return candidates

    def _changing_shape(self, node: Node) -> str | None:
        """A trial would show this too, but not every model can be tried."""
        shape = self._ctx.shape
        for inner in _with_callees([node]):
            if inner.op in ops.WHILES and (loop := Call.of(inner)):
                pairs = zip(loop.operands, loop.functions[1].results, strict=False)
                if not all(are_compatible(shape(first), shape(later)) for first, later in pairs):
                    return "a variable of its loop changes its shape"
        return None

    def _is_chosen_loop(self, node: Node) -> bool:
        is_loop = any(inner.op in ops.WHILES for inner in _with_callees([node]))
        return is_loop and any(fnmatchcase(node.name, pattern) for pattern in self._options.loops)

    def _compile(self, cluster: list[Node]) -> None:
        call = outline(cluster, "xla", **{MUST_COMPILE: True})
        for node in _with_callees([call]):
            node.attrs.pop(ops.LOWERED, None)  # XLA rejects Switch and Merge.
            if node.op in _FUSED_IF_PLACED:
                node.device = ""
        self.changed[call.graph] = None
        self._ctx.count("nodes", len(cluster))
        if depthwise := sum(node.op == "DepthwiseConv2dNative" for node in cluster):
            self._ctx.count("depthwise layers", depthwise)  # XLA is slow at them on a CPU.


def _along_tensor_lists(node: Node) -> list[Node]:
    """XLA takes and returns no TensorList, so a loop brings the nodes that make and read them."""
    makers = [value.node for value in node.inputs if value.dtype is DType.VARIANT]
    return makers + [n for v in node.outputs if v.dtype is DType.VARIANT for n in v.consumers]


def _plain_callee(node: Node) -> Function | None:
    """The function of a call that TensorFlow inlines, and whose nodes are judged one by one."""
    call = Call.of(node)
    if call is None or node.op not in ops.PARTITIONED_CALLS or node.attrs.get(MUST_COMPILE):
        return None
    (callee,) = call.functions
    return None if callee.attrs.get(NO_INLINE) or callee.attrs.get(MUST_COMPILE) else callee


def _with_callees(nodes: Iterable[Node]) -> Iterable[Node]:
    def inner_nodes(node: Node) -> list[Node]:
        call = Call.of(node)
        return [inner for function in call.functions for inner in function] if call else []

    return ancestors(nodes, inner_nodes)


def _is_heavy(node: Node) -> bool:
    return any(inner.op in _HEAVY_OPS for inner in _with_callees([node]))
