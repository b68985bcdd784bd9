"""`graphrewrite rewrite IN OUT`"""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any, get_args

from graphrewrite import urls
from graphrewrite.cli import common, recording, terminal, verify
from graphrewrite.cli.common import Exit
from graphrewrite.errors import UsageError
from graphrewrite.execution.options import Options
from graphrewrite.ir.core.module import Kind
from graphrewrite.ir.model import Model
from graphrewrite.ir.serde.complete import for_files
from graphrewrite.ir.serde.convert_kind import converted_message
from graphrewrite.passes.registry import resolve_pipeline
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.config import read_config
from graphrewrite.pipeline.report import Report
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.verification.results import Verification
from graphrewrite.views.tensor_names import format_tensor_names, tensor_names
from graphrewrite.writers.next_version import next_version_path, save_next_version
from graphrewrite.writers.saving import check_destination, save

_CONVERTED_ENDINGS = (".onnx", ".tflite", ".keras", ".h5")
_KINDS_BY_ENDING: dict[str, tuple[Kind, ...]] = {
    ".pb": ("graph_def",),
    ".pbtxt": ("graph_def", "meta_graph"),
    ".meta": ("meta_graph",),
    "/": ("saved_model",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser, "IN")
    parser.add_argument("output", metavar="OUT", help="where to write the result")
    pipeline = parser.add_mutually_exclusive_group()
    pipeline.add_argument(
        "--passes",
        action=common.Once,
        metavar="TEXT",
        help="such as serve, or \"clear_devices,serve(device='CPU')\" (default: prepare). "
        "`graphrewrite passes` lists them",
    )
    pipeline.add_argument("--config", metavar="FILE", help="read the pipeline from a text protobuf")
    parser.add_argument(
        "--output_format", choices=get_args(Kind), help="default: the kind of the input"
    )
    recording.add_arguments(parser)
    parser.add_argument("--dry_run", action="store_true", help="report, but write no model")
    placing = parser.add_mutually_exclusive_group()
    placing.add_argument(
        "--overwrite", action="store_true", help="replace an existing output, or dumps"
    )
    placing.add_argument(
        "--next_version", action="store_true", help="add a numbered version to the folder OUT"
    )
    parser.add_argument(
        "--verify", action="store_true", help="run input and result, and write only if they agree"
    )
    common.add_plugin_flag(parser)
    common.add_json_flag(parser)
    verify.add_verify_flags(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    verifying = _verify_options(args)
    steps = resolve_pipeline(_pipeline_text(args), plugins=args.plugins)
    # What a plugin prints is no part of the result.
    with terminal.progress("Reading the model") as say, contextlib.redirect_stdout(sys.stderr):
        model = common.load_model(args.model, args)
        output = _checked_output(model, args)
        recorder = recording.Recorder(model, args, say)
        report, verification = _run_passes(model, steps, recorder, verifying, args.output_format)
        status = Exit.OK if verification is None else verify.EXITS[verification.outcome]

        is_written = status is Exit.OK and not args.dry_run
        if is_written:
            say(f"Writing {output}")
            if args.next_version:
                output = save_next_version(model, args.output)
            else:
                save(model, output, format=args.output_format, overwrite=args.overwrite)
        elif args.dry_run:
            kind = args.output_format or model.kind
            converted_message(for_files(model, kind), kind)  # Refuses what `save` would.
        outcome = f"Wrote {urls.redacted(output)}" if is_written else "Nothing was written."
        summary = _summary(report, verification, model, args.output_format)
        recorder.write_report(report, summary, outcome)

    if args.json:
        is_added = is_written and args.next_version
        common.print_json(summary | ({"version_path": urls.redacted(output)} if is_added else {}))
    else:
        terminal.show(str(report))
        if verification is not None:
            common.print_text(f"\n{verification}")
        if "tensor_names" in summary:
            common.print_text(format_tensor_names(summary["tensor_names"]))
        common.print_text(outcome)
    return status


def _checked_output(model: Model, args: argparse.Namespace) -> str:
    if args.next_version:
        return next_version_path(model, args.output, format=args.output_format)
    if args.output_format is None:
        _check_name_fits_kind(args.output, model.kind, args.model)
    check_destination(model, args.output, format=args.output_format, overwrite=args.overwrite)
    return str(args.output)


def _check_name_fits_kind(output: str, kind: Kind, source: str) -> None:
    """A name never chooses the format, but it shows when the user expects another one."""
    ending = "/" if output.endswith("/") else Path(output).suffix
    if ending in _CONVERTED_ENDINGS:
        hint = " `graphrewrite convert IN OUT` writes those." * (ending in (".onnx", ".tflite"))
        raise UsageError(f"Only TensorFlow models are written, not {ending} files.{hint}")
    kinds = _KINDS_BY_ENDING.get(ending, (kind,))
    is_named_like_source = kind != "saved_model" and ending == Path(source).suffix
    if kind not in kinds and not is_named_like_source:
        freezing = " (and --passes=portable, to freeze it)" * (kinds[0] == "graph_def")
        raise UsageError(
            f"{output} is named like a {kinds[0]}, but would be a {kind} like the input. "
            f"Add --output_format={kinds[0]}{freezing}, or choose another name."
        )


def _summary(
    report: Report, verification: Verification | None, model: Model, format: Kind | None
) -> dict[str, Any]:
    summary = report.to_dict()
    if verification is not None:
        summary["verification"] = verification.to_dict()
    if format == "graph_def":  # It has no signatures to tell its callers these.
        summary["tensor_names"] = tensor_names(model)
    return summary


def _run_passes(
    model: Model,
    steps: list[Step],
    recorder: recording.Recorder,
    verifying: Options | None,
    format: Kind | None,
) -> tuple[Report, Verification | None]:
    before, after = recorder.before_pass, recorder.after_pass
    if verifying is None:
        return run_pipeline(model, steps, before_pass=before, after_pass=after), None
    from graphrewrite.verification.bisect_passes import run_verified

    return run_verified(
        model, steps, verifying, format=format, before_pass=before, after_pass=after
    )


def _verify_options(args: argparse.Namespace) -> Options | None:
    given = verify.verify_options(args)
    if given and not args.verify:
        raise UsageError(f"--{next(iter(given))} has no effect without --verify.")
    return Options(op_libraries=args.op_libraries, **given) if args.verify else None


def _pipeline_text(args: argparse.Namespace) -> list[str]:
    """The pipeline to run. A configuration also fills in the flags that were not given."""
    if args.config is None:
        return ["prepare" if args.passes is None else args.passes]
    config = read_config(Path(args.config))
    if args.tags is None and config.tags:
        args.tags = list(config.tags)
    args.inputs = args.inputs or list(config.inputs)
    args.outputs = args.outputs or list(config.outputs)
    return list(config.passes)
