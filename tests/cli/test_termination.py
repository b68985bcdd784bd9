import os
import signal
import subprocess
import sys
import time

import pytest
import tensorflow as tf

from tests.support.verifying import graph_def, placeholder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")

WHILE_REMOVING = """
import os, shutil, signal, tempfile, time
from graphrewrite.cli import main

def remove(*args, rmtree=shutil.rmtree, **options):
    signal.raise_signal(signal.SIGHUP)
    rmtree(*args, **options)

def command(argv):
    shutil.rmtree = remove
    tempfile.TemporaryDirectory().cleanup()
    time.sleep(60)

signal.signal(signal.SIGHUP, signal.SIG_DFL)
main.parse_arguments = command
main.main()
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def test_sigterm_leaves_neither_files_nor_workers(tmp_path, scratch):
    model = tmp_path / "model.pb"
    model.write_bytes(graph_def(lambda: tf.sin(placeholder())).SerializeToString())
    command = [sys.executable, "-m", "graphrewrite", "verify", model, model]
    process = subprocess.Popen(command, start_new_session=True)
    # One folder is the verifier's, and the other that of its worker.
    while process.poll() is None and len(list(scratch.glob("graphrewrite-*"))) < 2:
        time.sleep(0.01)
    process.terminate()

    assert process.wait() == 128 + signal.SIGTERM
    assert not list(scratch.iterdir())
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_a_signal_waits_for_a_folder_to_be_removed(scratch):
    assert subprocess.run([sys.executable, "-c", WHILE_REMOVING]).returncode == 128 + signal.SIGHUP
    assert not list(scratch.iterdir())
