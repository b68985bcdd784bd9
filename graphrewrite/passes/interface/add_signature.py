from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass, Shape, UsageError
from graphrewrite.ir.object_graph.traces import Trace, expose_trace, traced_functions
from graphrewrite.ir.types.shapes import are_compatible
from graphrewrite.passes.interface._shared import no_such


@dataclass(frozen=True, kw_only=True)
class AddSignature(ModelPass):
    """Makes a signature of a function that only `tf.saved_model.load` can call.

    The inputs get the names of the function's arguments. The outputs keep the keys of a dict, and
    are otherwise `output_0`, `output_1` and so on. Of traces that differ in `training`, the one for
    inference is taken. The variables and tables that it uses are restored in every loader.

    Options:
        function: The attribute of the loaded object, such as 'predict' or 'encoder.__call__'.
        key: The key of the new signature.
        shapes: Chooses among several traces: a shape for each input, as in `{'x': [None, 4]}`, or a
            list of shapes in the order of the arguments.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    function: str = "__call__"
    key: str = "serving_default"
    shapes: (
        Mapping[str, Sequence[int | None] | None] | Sequence[Sequence[int | None] | None] | None
    ) = None

    def run(self, model: Model, ctx: Context) -> None:
        functions = traced_functions(model)
        if not functions:
            raise UsageError("The model has no traced functions besides its signatures.")
        if self.function not in functions:
            raise no_such("function", self.function, functions)
        if self.key in model.signatures:
            raise UsageError(f"There is already a signature '{self.key}'. Give another `key`.")
        expose_trace(model, self._choose(functions[self.function]), self.key)

    def _choose(self, traces: list[Trace]) -> Trace:
        for_inference = [trace for trace in traces if not trace.is_training] or traces
        # Keras traces a layer again for each name that its input has had.
        distinct = {trace.type: trace for trace in reversed(for_inference)}
        traces = fitting = list(reversed(distinct.values()))
        if self.shapes is not None:
            exact = [trace for trace in traces if self._fits(trace, Shape.__eq__)]
            fitting = exact or [trace for trace in traces if self._fits(trace, are_compatible)]
        if len(fitting) == 1:
            return fitting[0]
        listed = "".join(f"\n  {self.function}{trace}" for trace in fitting or traces)
        if not fitting:
            raise UsageError(f"No trace takes the shapes {self.shapes}. There are:{listed}")
        raise UsageError(
            f"'{self.function}' has {len(fitting)} traces. Choose one with `shapes`:{listed}"
        )

    def _fits(self, trace: Trace, matches: Callable[[Shape, Shape], bool]) -> bool:
        shapes = self.shapes
        if not isinstance(shapes, Mapping):
            if shapes is None or len(shapes) != len(trace.inputs):
                return False
            shapes = dict(zip(trace.inputs, shapes, strict=True))
        return all(
            k in trace.inputs and matches(trace.inputs[k][1], Shape(d)) for k, d in shapes.items()
        )
