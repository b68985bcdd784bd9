"""What `rewrite` leaves besides the model: the report and the dumps."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphrewrite import urls
from graphrewrite.cli import common
from graphrewrite.errors import UsageError
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.base import Pass
from graphrewrite.pipeline.report import PassReport, Report
from graphrewrite.writers import atomic
from graphrewrite.writers.extra_files import check_extra_file
from graphrewrite.writers.saving import check_outside_input

if TYPE_CHECKING:
    from graphrewrite.views.report_html import HtmlReport

_FIRST_DUMP = "000_input.txt"
_DUMP_NAME = re.compile(r"[0-9]{3,}_\w+\.txt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", metavar="FILE", help="also write a .html or .json report")
    parser.add_argument(
        "--dump_dir", metavar="DIR", help="print the model there after each pass that changes it"
    )


class Recorder:
    """Refuses at once any path that it could not write later."""

    def __init__(self, model: Model, args: argparse.Namespace, say: Callable[[str], None]) -> None:
        self._model, self._args, self._say = model, args, say
        self._page: HtmlReport | None = None
        self._dump_numbers = itertools.count(1)
        ending = Path(args.report or "").suffix.lower()
        if args.report is not None:
            self._check_file(args.report, "--report")
            if ending not in (".html", ".json"):
                raise UsageError(
                    f"The name of a report ends in .html or .json, unlike {args.report}."
                )
        if args.dump_dir is not None:
            if urls.is_url(args.dump_dir):
                raise UsageError("--dump_dir takes a local folder, not a URL.")
            self._start_dumps(Path(args.dump_dir))
        if ending == ".html":
            from graphrewrite.views.report_html import HtmlReport

            self._page = HtmlReport(model)

    def before_pass(self, step: Pass) -> None:
        self._say(f"Running {step.name}")
        if self._page:
            self._page.before_pass(step)

    def after_pass(self, step: Pass, report: PassReport) -> None:
        if self._page:
            self._page.after_pass(step, report)
        if self._args.dump_dir is not None and report.changed:
            self._dump(f"{next(self._dump_numbers):03}_{step.name}.txt")
        self._say("Verifying" if self._args.verify else "Finishing")

    def write_report(self, report: Report, as_json: dict[str, Any], outcome: str) -> None:
        if self._args.report is None:
            return
        self._say("Writing the report")
        if self._page:
            verification = as_json.get("verification")
            text = self._page.render(
                report,
                source=urls.redacted(self._args.model),
                outcome=outcome,
                verification=verification,
            )
        else:
            text = common.format_json(as_json)
        self._write(self._args.report, text)

    def _check_file(self, path: str | Path, flag: str) -> None:
        check_extra_file(self._model, path, flag, output=self._args.output)

    def _start_dumps(self, folder: Path) -> None:
        self._check_file(folder / _FIRST_DUMP, "--dump_dir")
        if self._args.report and folder.resolve().is_relative_to(Path(self._args.report).resolve()):
            raise UsageError("--report must lie apart from --dump_dir.")
        # An earlier run's dumps would pass for this one's.
        if (folder / _FIRST_DUMP).exists():
            if not self._args.overwrite:
                raise UsageError(f"{folder} holds dumps. Choose another folder, or --overwrite.")
            for file in folder.iterdir():
                if _DUMP_NAME.fullmatch(file.name) and file.is_file():
                    check_outside_input(self._model, file)
                    file.unlink()
        self._dump(_FIRST_DUMP)

    def _dump(self, name: str) -> None:
        self._write(Path(self._args.dump_dir, name), str(self._model))

    def _write(self, path: str | Path, text: str) -> None:
        check_outside_input(self._model, path)  # A pass may have joined another model in.
        atomic.write_file(path, text.encode())
