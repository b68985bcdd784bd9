"""Every pass as pipeline text, with options that suit a model."""

from collections.abc import Sequence
from pathlib import Path

import graphrewrite as gr
from graphrewrite.ir.core.module import source_of
from graphrewrite.passes.registry import PassTable
from graphrewrite.runtime import schema

# For the passes that cannot run without options.
_OPTIONS = {
    "add_batching": "max_batch_size=16",
    "add_top_k": "output={output!r}, k=1",
    "append": "model={other!r}",
    "bind_inputs": "values={{{scalar!r}: {value}}}",
    "bundle_assets": "folder={other!r}",
    "set_tags": "tags='other'",
    "convert_precision": "to='float16'",
    "quantize": "kernel='xla'",
    "decode_images": "input={input!r}, size={size}",
    "downgrade_xla_modules": "tensorflow='2.19'",
    "expose": "outputs={{'seen': {tensor!r}}}",
    "extract": "outputs=[{output!r}]",
    "keep_signatures": "names=['serving_default']",
    "load_weights": "source={source!r}",
    "prepend": "model={other!r}, connect={{'y': {input!r}}}",
    "remap_devices": "mapping={{'/device:CPU:0': '/device:CPU:2'}}",
    "remove_attribute": "attribute='_class'",
    "remove_nodes": "ops=['Identity']",
    "rename_attribute": "old='_a', new='_b'",
    "rename_inputs": "mapping={{{input!r}: 'input'}}",
    "rename_node": "old={node!r}, new='renamed'",
    "rename_op": "old='AddV2', new='Add'",
    "rename_outputs": "mapping={{{output!r}: 'output'}}",
    "rename_signatures": "mapping={{'serving_default': 'other'}}",
    "select_implementations": "device='CPU'",
    "set_device": "device='/device:CPU:0'",
    "set_input_shapes": "shapes={{{input!r}: {shape}}}",
}
NAMES = list(PassTable().built_in)


def pass_texts(model: gr.Model, folder: Path, names: Sequence[str] = NAMES) -> dict[str, str]:
    """The model that `append` and `prepend` join is written to `folder`."""
    if signature := model.signatures.get("serving_default"):
        inputs = {key: tensor.values[0] for key, tensor in signature.inputs.items()}
        output = next(iter(signature.outputs))
    else:
        inputs = {value.node.name: value for value in model.inputs}
        output = model.outputs[0].node.name
    by_rank = sorted(inputs, key=lambda key: inputs[key].shape.rank or 0)
    scalar, largest = by_rank[0], inputs[by_rank[-1]]
    facts = {
        "input": by_rank[-1],
        "output": output,
        "tensor": largest.name,
        "node": next(node.name for node in model.graph if not node.is_pinned),
        "shape": [1, *(largest.shape.dims or ())[1:]],
        "size": list((largest.shape.dims or ())[1:3]) if largest.shape.rank == 4 else 2,
        "scalar": scalar,
        "value": True if inputs[scalar].dtype is gr.DType.BOOL else 1.0,
        "source": str(source_of(model).file),
        "other": str(_identity_model(folder / "identity")),
    }
    return {name: f"{name}({_OPTIONS.get(name, '').format(**facts)})" for name in names}


def _identity_model(path: Path) -> Path:
    model = gr.from_proto(schema.GraphDef())
    x = model.graph.add("Placeholder", name="x", attrs={"dtype": gr.DType.FLOAT32})
    model.graph.add("Identity", x.outputs, name="y")
    model = gr.from_proto(model.to_proto(), inputs=["x"], outputs=["y"])
    gr.save(model, path, format="saved_model", overwrite=True)
    return path
