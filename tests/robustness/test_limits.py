"""A small file cannot make a command take the machine's memory or time, or act on it."""

import json
import subprocess
import sys

import pytest

from tests.robustness import extremes

# They do not suit these graphs, which have no signatures and whose shapes need not agree.
MAY_REFUSE = {"keep_signatures", "rename_signatures", "set_input_shapes", "free_batch"}
MAY_REFUSE |= {"add_batching", "load_weights"}
MAY_REFUSE |= {"add_signature", "add_top_k", "add_warmup", "append", "decode_images", "prepend"}
MAY_REFUSE |= {"bind_inputs", "bundle_assets", "set_tags"}
MAY_REFUSE |= {"parse_examples", "unparse_examples"}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_extreme_models_under_caps(tmp_path):
    words = [sys.executable, extremes.__file__]
    process = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr[-500:]
    endings = list(map(json.loads, process.stdout.splitlines()))
    assert {model for model, *_ in endings} == set(extremes.MODELS)
    for model, command, status, log in endings:
        allowed = (0, 1) if command == "check" else (0, 2) if command in MAY_REFUSE else (0,)
        assert status in allowed, f"{command} on {model}: {log}"
    assert {file.stem for file in tmp_path.iterdir()} == set(extremes.MODELS)
