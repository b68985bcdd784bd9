"""The object graph's own record of which functions XLA compiles."""

from __future__ import annotations

from collections.abc import Container

from graphrewrite.ir.core.module import Module


def clear_jit_compile(model: Module, *, keeping: Container[str]) -> None:
    """Keeps `tf.saved_model.load` from compiling a method anew, unless it traced to `keeping`."""
    for item in model._meta_graph.object_graph_def.nodes if model._meta_graph else ():
        if item.HasField("function"):
            spec, traces = item.function.function_spec, item.function.concrete_functions
        elif item.HasField("bare_concrete_function"):
            bare = item.bare_concrete_function
            spec, traces = bare.function_spec, [bare.concrete_function_name]
        else:
            continue
        if spec.jit_compile == spec.ON and not any(name in keeping for name in traces):
            spec.ClearField("jit_compile")
            model._journal.other_changed()
