"""`verify` with an ONNX or TFLite file as B."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from graphrewrite.errors import UsageError
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.converted_files import match_file
from graphrewrite.execution.staging.copies import scratch_folder
from graphrewrite.execution.staging.interface import interface_of
from graphrewrite.ir.model import Model
from graphrewrite.runtime.worker import other_runtimes
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.targets.converters import Converted
from graphrewrite.targets.reference import ReferenceModel
from graphrewrite.verification.results import Verification


def verify_file(model: Model, path: str, options: Options, *, shared: bool) -> Verification:
    """Compares a file with the one signature that it stands for, as `convert` does."""
    if options.locate:
        raise UsageError("Locating a difference needs a TensorFlow model as B.")
    with scratch_folder() as folder, shared_worker() as worker:
        file = match_file(model, path)
        entry = interface_of(model).entries[file.entry.signature]
        lost = [
            f"only A has the output {key!r}" for key in entry.outputs if key not in file.outputs
        ]
        if gaps := file.gaps + ([] if shared and file.outputs else lost):
            return Verification(differences=tuple(f"In {entry.name}, {gap}" for gap in gaps))
        outputs = {key: entry.outputs[key] for key in file.outputs}
        reference = ReferenceModel(
            model, replace(entry, outputs=outputs, targets=()), options, folder, worker
        )
        run = functools.partial(other_runtimes.run_file, path=path)
        converted = Converted(
            path=Path(path), obstacles=[], inputs=file.inputs, outputs=file.outputs, run=run
        )
        result = reference.compare(file.entry, converted)
    fixed = [
        f"B takes {key} only as {port.type}"
        for key, port in file.entry.inputs.items()
        if port != entry.inputs[key]
    ]
    return replace(result, notes=(*fixed, *result.notes))
