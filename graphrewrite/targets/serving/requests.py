"""What keeps the server's APIs from calling a signature, or from batching its requests."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphrewrite.ir.metadata.signatures import Signature, SignatureTensor, served_signatures
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.resources import nodes_needed
from graphrewrite.ir.saved_model.serving_apis import EXAMPLE_APIS, ExampleApi, offers
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import completed
from graphrewrite.targets.obstacles import Obstacle
from graphrewrite.transforms.batch_rows.roles import Traced, Unproven
from graphrewrite.transforms.batch_rows.trace import Tracer, batch_of, state_write

_JSON_TYPES = frozenset(
    {DType.BOOL, DType.FLOAT32, DType.FLOAT64, DType.STRING}
    | {DType.INT8, DType.INT16, DType.INT32, DType.INT64, DType.UINT8, DType.UINT32, DType.UINT64}
)
_EXAMPLE_OUTPUTS: dict[str, tuple[DType, tuple[int, ...]]] = {
    "classes": (DType.STRING, (2,)),
    "scores": (DType.FLOAT32, (2,)),
    "outputs": (DType.FLOAT32, (1, 2)),
}
"""The dtype and the ranks that Classify and Regress need of each output."""
_NEEDS_ROWS = "which --enable_batching and REST's row format need"
_SOME_LENGTH = 64  # For an axis of any size. Where a model rejects it, nothing is found.


def request_obstacles(model: Model) -> Iterator[Obstacle]:
    tracer = Tracer(model)
    for key, signature in model.signatures.items():
        found = [*_of_predict(signature), *_of_example_apis(model, key)]
        if not any(obstacle.severity == "error" for obstacle in found):
            found += _of_batching(model, signature, tracer)
        yield from (replace(obstacle, path=f"the signature '{key}'") for obstacle in found)


def _warning(message: str, fix: str = "") -> Obstacle:
    return Obstacle(severity="warning", message=message, fix=fix)


def _extract_without(signature: Signature, unwanted: list[str]) -> str:
    kept = [key for key in signature.outputs if key not in unwanted]
    return f"extract(outputs={kept})" if kept else ""


def _is_sendable(tensor: SignatureTensor) -> bool:
    return tensor.kind == "dense" and tensor.dtype not in (DType.RESOURCE, DType.VARIANT)


def _of_predict(signature: Signature) -> Iterator[Obstacle]:
    unfit = [key for key, tensor in signature.outputs.items() if not _is_sendable(tensor)]
    for key in unfit:
        yield Obstacle(
            message=f"Predict cannot return '{key}', which is no dense array; a request works only "
            "if its output_filter leaves that out, and REST has none",
            fix=_extract_without(signature, unfit),
        )
    if not signature.outputs:
        yield _warning("Predict cannot call a signature without outputs")
    fed: dict[object, str] = {}
    for key, tensor in signature.inputs.items():
        if not _is_sendable(tensor):
            yield Obstacle(message=f"Predict cannot feed '{key}', which is no dense array")
        elif (first := fed.setdefault(tensor.values, key)) != key:
            yield Obstacle(message=f"'{first}' and '{key}' are one tensor, which is then fed twice")
    for key, tensor in (*signature.inputs.items(), *signature.outputs.items()):
        if _is_sendable(tensor) and tensor.dtype not in _JSON_TYPES:
            yield _warning(f"REST cannot carry '{key}', which is {tensor.dtype}; gRPC can")


def _of_example_apis(model: Model, key: str) -> Iterator[Obstacle]:
    signature = model.signatures[key]
    api: ExampleApi | None = EXAMPLE_APIS.get(signature.method_name)
    if api and not offers(served_signatures(model)[key], api):
        yield _warning(f"its method is {api}, but its keys suit only Predict")
    elif api:
        for name in sorted(signature.outputs.keys() & _EXAMPLE_OUTPUTS.keys()):
            tensor, (dtype, ranks) = signature.outputs[name], _EXAMPLE_OUTPUTS[name]
            if tensor.dtype is not dtype or tensor.shape.rank not in (None, *ranks):
                yield _warning(
                    f"{api} refuses '{name}', which is {tensor.dtype}{tensor.shape} and not "
                    f"{dtype} of rank {' or '.join(map(str, ranks))}; Predict takes it"
                )


def _of_batching(model: Model, signature: Signature, tracer: Tracer) -> Iterator[Obstacle]:
    """The server joins all inputs along the first axis, and splits all outputs there."""
    inputs = {key: tensor.values[0] for key, tensor in signature.inputs.items()}
    needed = nodes_needed((t.values[0] for t in signature.outputs.values()), fed=inputs.values())
    if write := state_write(needed, model):
        message = f"it updates '{write.resource.name}', which all clients share"
        yield _warning(message, "expose_state" if write.resource.op.startswith("Var") else "")
    if not inputs:
        yield _warning("neither REST nor --enable_batching takes a request without inputs")
    shapes = {k: completed(t.shape, t.values[0].shape) for k, t in signature.inputs.items()}
    for key in (key for key, shape in shapes.items() if shape.rank == 0):
        yield Obstacle(
            message=f"the input '{key}' has no batch axis, {_NEEDS_ROWS}",
            fix=f"bind_inputs(values={{{key!r}: VALUE}})",
        )
    batched = {key: shape.dims for key, shape in shapes.items() if shape.dims}
    for key in (key for key, dims in batched.items() if None in dims[1:]):
        yield _warning(
            f"with --enable_batching, requests whose '{key}' differ in size fail together, unless "
            "the --batching_parameters_file sets pad_variable_length_inputs. That repeats a "
            "request's first element, which the model takes for data, and pads the answers too"
        )
    sizes = {dims[0] for dims in batched.values()}
    if len(sizes) > 1:
        listed = ", ".join(f"'{key}' {shapes[key]}" for key in batched)
        yield Obstacle(message=f"the inputs {listed} do not share a first axis, {_NEEDS_ROWS}")
    elif any(shape.rank != 0 for shape in shapes.values()):
        given = {value: Traced(Unproven(value.node)) for value in inputs.values()}
        for key, dims in batched.items():
            given[inputs[key]] = batch_of([size or _SOME_LENGTH for size in dims])
        traced = tracer.trace((node for node in model.graph.sorted() if node in needed), given)
        outputs = {key: traced.get(t.values[0]) for key, t in signature.outputs.items()}
        yield from _of_rows(signature, outputs, next(iter(sizes), None))


def _of_rows(
    signature: Signature, outputs: dict[str, Traced | None], fixed_size: int | None
) -> Iterator[Obstacle]:
    unfit, doubts = [], []
    for key, traced in outputs.items():
        if traced and not isinstance(traced.role, Unproven):
            has_rows = traced.is_batch_major
        else:
            dims = signature.outputs[key].shape.dims
            has_rows = dims is None or dims[:1] in ((None,), (fixed_size,))
        if not has_rows:
            unfit.append(key)
        elif traced and isinstance(traced.role, Unproven):
            doubts.append(traced.role)
    for key in unfit:
        message = f"the output '{key}' does not have the batch as its first axis, {_NEEDS_ROWS}"
        yield Obstacle(message=message, fix=_extract_without(signature, unfit))
    if fixed_size and doubts:
        message = f"it takes batches of {fixed_size}, and --enable_batching makes others"
        yield _warning(message, "free_batch")
    elif mixing := next((doubt for doubt in doubts if doubt.mixes), None):
        yield _warning(
            f"{mixing} works across the batch, so with --enable_batching one client's rows may "
            "change another's answer"
        )
