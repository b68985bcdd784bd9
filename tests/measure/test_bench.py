import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.cli.main import parse_arguments, run_command
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.options import Options
from graphrewrite.measure import bench as benching
from graphrewrite.measure.bench import bench
from graphrewrite.measure.bench_results import Benchmark, Samples
from graphrewrite.runtime.worker import timing
from tests.support.verifying import export, graph, placeholder

ROWS = tf.TensorSpec((None, 3), name="x")


@pytest.fixture
def processes(worker, monkeypatch):
    """Stands the running worker in for fresh ones, and lists what each closed one had loaded."""
    closed = []

    class Reused:
        def __init__(self):
            self.paths = []
            self.configure = worker.configure

        def ask(self, function, *args):
            if function is timing.start:
                self.paths.append(args[0].path)
            return worker.ask(function, *args)

        def close(self):
            closed.append(self.paths)

    monkeypatch.setattr(benching, "Worker", Reused)
    monkeypatch.setattr(benching, "_TURN_SECONDS", 0)
    monkeypatch.setattr(benching, "_WARM_UP_SECONDS", 0)
    return closed


@pytest.fixture(scope="module")
def two_signatures(tmp_path_factory):
    scale = tf.Variable(2.0)
    functions = {"scale": (lambda x: x * scale, ROWS), "negate": (lambda x: -x, ROWS)}
    return export(tmp_path_factory.mktemp("bench") / "model", functions, scale=scale)


def negation(**options):
    return graph(lambda: -placeholder(**options))


def test_the_command_tells_a_heavy_model_from_a_light_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(benching, "_TURNS", 1)

    def heavy():  # Fills 128 MiB on every call.
        return tf.reduce_max(tf.fill([2**25], placeholder()[0, 0])) * tf.ones((1, 3))

    gr.save(graph(heavy), tmp_path / "a.pb")
    gr.save(negation(), tmp_path / "b.pb")
    words = ["bench", f"{tmp_path}/a.pb", f"{tmp_path}/b.pb", "--rounds=1", "--json"]
    assert run_command(parse_arguments(words)) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["input_shapes"] == {"x:0": [1, 3]}
    a, b = ({k: v[model]["median"] for k, v in result["figures"].items()} for model in "ab")
    assert 100 < (a["peak_memory_bytes"] - b["peak_memory_bytes"]) / 2**20 < 300
    assert a["latency_seconds"] > b["latency_seconds"] > 0
    assert a["first_answer_seconds"] > a["load_seconds"] > 0


def test_every_load_has_its_own_process_and_the_order_alternates(processes, tmp_path):
    paths = [str(tmp_path / name) for name in ("a.pb", "b.pb")]
    for path in paths:
        gr.save(negation(), path)
    result = bench(*map(gr.load, paths), Options(), rounds=2)
    a, b = paths
    assert processes == [[b], [a], [a], [b]]  # The last to start is the first to close.
    assert len(result.a.load_seconds) == len(result.b.peak_memory_bytes) == 2


def test_feeds_choose_the_signature_and_the_batch(processes, two_signatures):
    model, feeds = gr.load(two_signatures), {"scale": {"x": np.ones((7, 3))}}
    result = bench(model, model, Options(feeds=feeds), rounds=1)
    assert (result.signature, result.input_shapes, result.notes) == ("scale", {"x": (7, 3)}, ())


def test_one_model_is_enough(processes, two_signatures):
    result = bench(gr.load(two_signatures), None, Options(), signature="negate", rounds=1)
    assert result.signature == "negate"
    assert list(result.to_dict()["figures"]["load_seconds"]) == ["a"]
    assert "A / B" not in str(result)


@pytest.mark.parametrize(
    ("arguments", "feeds", "message"),
    [
        ({}, None, "Choose one of .* with --signature"),
        ({"signature": "scal"}, None, "Did you mean 'scale'"),
        ({"signature": "scale"}, {"negate": {"x": [[1, 2, 3]]}}, "nothing for the signature"),
        ({"rounds": 0}, None, "at least 1"),
    ],
)
def test_an_unclear_request_is_refused(two_signatures, arguments, feeds, message):
    with pytest.raises(UsageError, match=message):
        bench(gr.load(two_signatures), None, Options(feeds=feeds), **arguments)


def test_models_with_other_inputs_are_refused():
    with pytest.raises(UsageError, match="cannot be given the same call"):
        bench(negation(), negation(dtype=tf.int32), Options())


def test_an_unsafe_model_runs_only_when_allowed(processes, tmp_path):
    def writing():
        x = placeholder()
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "written"), "text")]):
            return -x

    with pytest.raises(UsageError, match=r"B writes files.*--allow_unsafe"):
        bench(negation(), graph(writing), Options())
    assert not (tmp_path / "written").exists()
    bench(negation(), graph(writing), Options(allow_unsafe=True), rounds=1)
    assert (tmp_path / "written").exists()


@pytest.mark.parametrize("culprit", "AB")
def test_a_model_that_fails_is_named_before_any_round(processes, culprit):
    failing = graph(lambda: tf.debugging.check_numerics(placeholder() / 0, "not finite"))
    models = (failing, negation()) if culprit == "A" else (negation(), failing)
    with pytest.raises(ModelError, match=f"^{culprit} cannot .*not finite"):
        bench(*models, Options())
    assert processes == []


def test_the_table_gives_medians_spreads_and_paired_ratios():
    def samples(*seconds):
        return Samples(
            load_seconds=[*seconds],
            first_answer_seconds=[2 * each for each in seconds],
            latency_seconds=[each / 1000 for each in seconds],
            peak_memory_bytes=[2**30] * len(seconds),
        )

    result = Benchmark(
        signature="s",
        input_shapes={"x": (1, 3)},
        rounds=3,
        a=samples(1, 2, 9),
        b=samples(1, 0.5, 3),
    )
    assert str(result).splitlines()[:7] == [
        "Called signature 's' with 'x' [1, 3].",
        "",
        "                        A                         B                         A / B",
        "Load                    2.00 s (1.00 to 9.00)     1.00 s (0.500 to 3.00)    3.00x (1.00 to 4.00)",  # noqa: E501
        "Load and first answer   4.00 s (2.00 to 18.0)     2.00 s (1.00 to 6.00)     3.00x (1.00 to 4.00)",  # noqa: E501
        "Steady latency          2.00 ms (1.00 to 9.00)    1.00 ms (0.500 to 3.00)   3.00x (1.00 to 4.00)",  # noqa: E501
        "Peak memory             1024 MiB (1024 to 1024)   1024 MiB (1024 to 1024)   1.00x (1.00 to 1.00)",  # noqa: E501
    ]
