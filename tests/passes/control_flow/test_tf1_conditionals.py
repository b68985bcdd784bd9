import contextlib

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import nodes_of, placeholder, reasons
from tests.support.loaders import session_config

v1 = tf.compat.v1
both_ways = pytest.mark.parametrize("flag", [False, True])


@pytest.fixture(autouse=True)
def v1_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def fold(build, outputs="y", passes="fold_branches"):
    """The MetaGraph of what `build(x)` makes, the model after folding, and the skips."""
    with tf.Graph().as_default():
        build(placeholder("x"))
        original = v1.train.export_meta_graph()
    model = gr.from_proto(original, outputs=outputs)
    report = gr.run(model, passes)
    assert not any(entry.changed for entry in gr.run(model, passes).passes)
    return original, model, reasons(report)


@contextlib.contextmanager
def session_on(meta_graph):
    with v1.Session(graph=tf.Graph(), config=session_config(grappler=False)) as session:
        v1.train.import_meta_graph(meta_graph)
        yield session


def values_and_gradients(meta_graph):
    with session_on(meta_graph) as session:
        x, y = map(session.graph.get_tensor_by_name, ("x:0", "y:0"))
        fetches = [y, *tf.gradients(y, x)]
        return [session.run(fetches, {x: value}) for value in (-2, 3)]


def loop(x, step=lambda total: total * 2):
    return tf.while_loop(lambda i, _: i < 3, lambda i, total: (i + 1, step(total)), (0, x))[1]


SHAPES = {
    "plain": (lambda x, c: tf.cond(c(), lambda: x * 3, lambda: x * x), 0),
    "nested": (
        lambda x, c: tf.cond(c(), lambda: tf.cond(c(), lambda: x * 3, lambda: -x), lambda: x * x),
        0,
    ),
    "chained": (
        lambda x, c: tf.cond(
            tf.cond(c(), lambda: tf.constant(False), lambda: tf.constant(True)),
            lambda: x * 3,
            lambda: x * x,
        ),
        0,
    ),
    "inside an open cond": (
        lambda x, c: tf.cond(x > 0, lambda: tf.cond(c(), lambda: x * 3, lambda: -x), lambda: x * x),
        1,
    ),
    "around an open cond": (
        lambda x, c: tf.cond(
            c(),
            lambda: tf.cond(x > 0, lambda: x * 3, lambda: -x),
            lambda: tf.cond(x > 0, lambda: x * x, lambda: x * 5),
        ),
        1,
    ),
    "inside a loop": (
        lambda x, c: loop(x, lambda t: tf.cond(c(), lambda: t * t, lambda: t * x)),
        2,
    ),
    "constants inside a loop": (
        lambda x, c: loop(x, lambda t: t * tf.cond(c(), lambda: 2.0, lambda: x)),
        2,
    ),
    "around loops": (lambda x, c: tf.cond(c(), lambda: loop(x), lambda: loop(x, tf.square)), 2),
}


@both_ways
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_shared", [False, True], ids=["own", "shared"])
def test_values_and_gradients_are_kept(shape, flag, is_shared):
    compute, merges_left = SHAPES[shape]

    def build(x):
        shared = tf.constant(flag)
        tf.identity(compute(x, lambda: shared if is_shared else tf.constant(flag)), name="y")

    original, model, skipped = fold(build)
    assert not skipped
    assert len(nodes_of(model, "Merge")) == merges_left
    assert merges_left or not nodes_of(model, "Switch")
    assert merges_left or not model.to_proto().collection_def
    expected = values_and_gradients(original)
    assert values_and_gradients(model.to_proto()) == expected
    if is_shared:
        gr.run(model, "remove_identities,merge_duplicates")
        assert values_and_gradients(model.to_proto()) == expected


@both_ways
@pytest.mark.parametrize("outputs", ["y", "y,merge:1"])
def test_value_index_is_the_position_of_the_live_input(flag, outputs):
    def build(x):
        otherwise, then = tf.raw_ops.Switch(data=x, pred=flag)
        value, index = tf.raw_ops.Merge(inputs=[then * 2, otherwise * 3], name="merge")
        tf.add(value, tf.cast(index, tf.float32), name="y")

    _, model, _ = fold(build, outputs)
    assert not nodes_of(model, "Switch", "Merge")
    with session_on(model.to_proto()) as session:
        assert session.run(["y:0", "merge:1"], {"x:0": 10}) == ([20, 0] if flag else [31, 1])


@both_ways
def test_a_dead_tensor_that_is_named_stays_dead(flag):
    def build(x):
        otherwise, then = tf.raw_ops.Switch(data=x, pred=flag)
        sides = [tf.negative(otherwise, name="False"), tf.square(then, name="True")]
        tf.raw_ops.Merge(inputs=sides, name="y")

    _, model, skipped = fold(build, "y,False,True")
    assert list(skipped) == [str(not flag)] and not nodes_of(model, "Merge")
    with session_on(model.to_proto()) as session:
        assert session.run("y:0", {"x:0": 3}) == (9 if flag else -3)
        with pytest.raises(tf.errors.InvalidArgumentError):
            session.run(f"{not flag}:0", {"x:0": 3})


@both_ways
@pytest.mark.parametrize("in_loop", [False, True])
def test_effects_run_as_often_as_before(flag, in_loop):
    def build(x):
        outside, inside = (
            tf.raw_ops.VariableV2(shape=[], dtype=tf.float32, name=name) for name in ("out", "in")
        )
        tf.group(v1.assign(outside, 0.0), v1.assign(inside, 0.0), name="reset")

        def step(total):
            bumped = v1.assign_add(outside, 1.0) * 0
            then = lambda: total + bumped + v1.assign_add(inside, 1.0)  # noqa: E731
            return tf.cond(tf.constant(flag), then, lambda: -total)

        tf.identity(loop(x, step) if in_loop else step(x), name="y")

    _, model, _ = fold(build, "y,reset,out,in")
    assert len(nodes_of(model, "Merge")) == 2 * in_loop
    with session_on(model.to_proto()) as session:
        session.run("reset")
        session.run("y:0", {"x:0": 1})
        times = 3 if in_loop else 1
        assert session.run(["out:0", "in:0"]) == [times, times * flag]


def test_a_predicate_that_can_be_fed_is_left_alone():
    def build(x):
        training = v1.placeholder_with_default(False, [])
        tf.identity(tf.cond(training, lambda: x * 2, lambda: x), name="y")

    original, model, _ = fold(build)
    assert model.to_proto() == original


@pytest.mark.parametrize("live_side_needs_it", [False, True])
def test_only_the_effect_is_kept_of_what_a_dead_branch_alone_read(live_side_needs_it):
    def build(x):
        count = v1.Variable(0.0, name="count", use_resource=False)
        h = tf.identity(v1.assign_add(count, x))
        statistic = tf.sqrt(tf.square(h))
        live = h if live_side_needs_it else x
        tf.identity(tf.cond(tf.constant(False), lambda: statistic + 1, lambda: -live), name="y")

    _, model, _ = fold(build, passes="fold_branches,prune")

    assert not nodes_of(model, "Sqrt", "Square")
    with session_on(model.to_proto()) as session:
        session.run("count/Assign")
        assert session.run("y:0", {"x:0": 2}) == -2
        assert session.run("count:0") == 2
