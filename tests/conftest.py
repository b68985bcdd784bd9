import gc
import os
import random

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")

import pytest
import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
gc.set_threshold(50_000)  # A full collection walks through all of TensorFlow.
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--update_goldens", action="store_true", help="rewrite the golden files")


@pytest.fixture(autouse=True)
def same_weights():
    """Both Keras versions seed their initializers from Python's generator."""
    random.seed(0)


@pytest.fixture
def golden(request):
    """Asserts that a text is what a file holds; with --update_goldens, makes it so."""

    def compare(path, text):
        if request.config.getoption("--update_goldens"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")

    return compare


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its exit code, stdout and stderr."""
    from graphrewrite.cli.main import parse_arguments, run_command

    def run(*argv):
        try:
            status = run_command(parse_arguments([str(word) for word in argv]))
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run
