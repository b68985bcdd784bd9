"""Verifies every model of the corpus against itself, with generated inputs only.

    GRAPHREWRITE_CORPUS=FOLDER python tools/verify_corpus.py [--passes=TEXT] [NAME ...]

With --passes, each is verified against its rewritten form instead. Fails if any model is found
different, or if one that the manifest calls `plain` is not found equal.
"""

import argparse
import collections
import json
import os
import sys
import time
from pathlib import Path

import graphrewrite as gr
from graphrewrite.execution.options import Options
from graphrewrite.passes.registry import resolve_pipeline
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.verification.bisect_passes import run_verified


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--passes", default="", metavar="TEXT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each result in full")
    args = parser.parse_args()
    if not (folder := os.environ.get("GRAPHREWRITE_CORPUS")):
        parser.error("GRAPHREWRITE_CORPUS is not set")
    entries = json.loads(Path(folder, "manifest.json").read_text())
    tally: collections.Counter[tuple[str, str]] = collections.Counter()
    with shared_worker():
        for entry in (e for e in entries if e["name"] in args.names or not args.names):
            start = time.perf_counter()
            model = gr.load(
                Path(folder, "models", entry["path"]),
                inputs=entry.get("inputs") or (),
                outputs=entry.get("outputs") or (),
            )
            _, result = run_verified(model, resolve_pipeline(args.passes), Options(seed=args.seed))
            seconds = time.perf_counter() - start
            tally[entry["run"], result.outcome.value] += 1
            print(f"{entry['name']:32} {entry['run']:8} {result.outcome:11} {seconds:5.1f} s")
            reasons = (*result.differences, *result.obstacles)
            for line in str(result).splitlines() if args.verbose else reasons[:3]:
                print(f"    {line}")
            sys.stdout.flush()
    for (kind, outcome), count in sorted(tally.items()):
        print(f"{kind}: {count} {outcome}")
    return any(
        outcome == "different" or (kind == "plain" and outcome != "equal")
        for kind, outcome in tally
    )


if __name__ == "__main__":
    sys.exit(main())
