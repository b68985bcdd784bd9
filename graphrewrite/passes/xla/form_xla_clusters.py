from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Call, Context, Function, Graph, GraphPass, ops
from graphrewrite.ir.query.check import first_error
from graphrewrite.ir.types.attr_names import CLUSTER, MUST_COMPILE


@dataclass(frozen=True, kw_only=True)
class FormXlaClusters(GraphPass):
    """Moves each call that XLA must compile into a function of its own.

    A partitioned call whose `_XlaMustCompile` is true moves into a cluster: a new `_noinline`
    function that holds just that call and returns its results. There the call is still marked,
    and also has the attribute `_graphrewrite_xla_cluster`. The call that takes its place is
    unmarked and equally stateful, and has the old name, device, inputs and control edges.

    The function has that attribute too, except in a SavedModel: `tf.saved_model.load` rejects a
    function with an attribute that it does not know.
    """

    def run(self, graph: Graph, ctx: Context) -> None:
        stays_whole = isinstance(graph, Function) and graph.attrs.get("_noinline")
        for node in graph.find(*ops.PARTITIONED_CALLS):
            if node.attrs.get(MUST_COMPILE) is not True or (stays_whole and CLUSTER in node.attrs):
                continue
            call = Call.of(node)
            if (error := first_error(node)) or call is None:
                ctx.skip(node, error or "it calls no function of the library")
            elif call.functions[0].is_generic:
                ctx.skip(node, "its function is generic")
            else:
                _wrap(call)
                ctx.count("clusters")


def _wrap(call: Call) -> None:
    node, (callee,) = call.node, call.functions
    cluster = node.graph.model.functions.add("xla_cluster")
    cluster.attrs["_noinline"] = True
    if node.graph.model.kind != "saved_model":
        cluster.attrs[CLUSTER] = True
    cluster.is_stateful = node.op == "StatefulPartitionedCall" or callee.is_stateful
    arguments = [cluster.add_argument(argument) for argument in callee.arguments]
    inner = cluster.copy(
        [node],
        rename=lambda _: "compiled",
        values=dict(zip(call.operands, arguments, strict=True)),
        controls=dict.fromkeys(node.control_inputs, ()),
    )[node]
    inner.inputs = arguments  # One value may be passed twice.
    inner.colocated_with = ()
    # It runs where the outer call is placed. A device of its own might not be soft-placed.
    inner.requested_device = ""
    inner.attrs[CLUSTER] = True
    cluster.control_outputs = (inner,)
    for value in inner.outputs:
        cluster.add_result(value)
    node.attrs["f"] = cluster.name
    del node.attrs[MUST_COMPILE]
