from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Call, Context, Function, Guarantee, Model, ModelPass
from graphrewrite.analysis.effects import Effects
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.core.function import signature_types
from graphrewrite.ir.core.library import is_gradient_half
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS, API_PREFERRED_DEVICE
from graphrewrite.ir.types.devices import parse_device, parse_device_type
from graphrewrite.transforms.call_ordering import Fencer


@dataclass(frozen=True, kw_only=True)
class SelectImplementations(ModelPass):
    """Picks, among a function's implementations, the one for a device.

    Functions with the same `api_implements`, such as the plain and the cuDNN form of a Keras 2
    LSTM or GRU, are interchangeable, and TensorFlow chooses while loading. This makes the choice
    now: each call runs the function whose `api_preferred_device` is the call's own device type, or
    else `device`, and keeps its function if there is none. The chosen function loses the mark, so
    it can be inlined, and the others go. The two halves of a gradient are left to TensorFlow.

    Options:
        device: The type, such as 'CPU', on which a call that names none will run.
    """

    guarantee: ClassVar[Guarantee] = "inference"
    device: str

    def __post_init__(self) -> None:
        parse_device_type(self.device)

    def run(self, model: Model, ctx: Context) -> None:
        groups: dict[str, list[Function]] = {}
        for function in model.functions.values():
            if API_IMPLEMENTS in function.attrs:
                groups.setdefault(str(function.attrs[API_IMPLEMENTS]), []).append(function)
        unmarked: dict[Function, Function] = {}
        pending = [node for group in groups.values() for f in group for node in f.callers]
        for node in pending:
            call = plain_call(node)
            if call is None:
                ctx.skip(node, "it is not a plain call")
            elif is_gradient_half(call.functions[0]):
                ctx.skip(node, "it runs one half of a gradient")
            elif API_IMPLEMENTS in call.functions[0].attrs:
                chosen = self._choose(
                    call, groups[str(call.functions[0].attrs[API_IMPLEMENTS])], ctx
                )
                if chosen not in unmarked:
                    unmarked[chosen] = model.functions.copy(chosen)
                    inner = filter(None, map(plain_call, unmarked[chosen].nodes))
                    pending += [c.node for c in inner if API_IMPLEMENTS in c.functions[0].attrs]
                call.retarget(0, unmarked[chosen])
                ctx.count("calls resolved")
        fencer = Fencer(Effects.of(model))
        for function in unmarked.values():
            fencer.fence_callers(function)

    def _choose(self, call: Call, group: list[Function], ctx: Context) -> Function:
        (current,) = call.functions
        own = parse_device(call.node.device)
        wanted = (own.type if own else None) or parse_device_type(self.device)
        for function in (current, *group):
            is_preferred = function.attrs.get(API_PREFERRED_DEVICE) == wanted
            if (
                is_preferred
                and not is_gradient_half(function)
                and _have_same_types(function, current)
            ):
                if wanted != "CPU":
                    ctx.warn(f"Implementations for {wanted} are chosen, without a CPU fallback.")
                return function
        return current


def _have_same_types(one: Function, other: Function) -> bool:
    is_generic = one.is_generic or other.is_generic
    return not is_generic and signature_types(one) == signature_types(other)
