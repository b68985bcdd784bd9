import collections
import itertools

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import (
    LOADERS,
    assert_same_values,
    graph_session,
    run_graph,
    run_saved_model,
)

v1 = tf.compat.v1
ROWS, MANY = 5, 5
COMBINERS = ("sum", "mean", "sqrtn")
FOLD = "remove_identities,fold_constants,simplify_ops,remove_identities"


def table(seed, rows=ROWS, width=2, dtype="float32"):
    return tf.constant(np.random.default_rng(seed).normal(size=(rows, width)).astype(dtype))


def sparse_input(name, dtype=tf.int64):
    indices = placeholder(f"{name}_indices", tf.int64, [None, 2])
    shape = placeholder(f"{name}_shape", tf.int64, [2])
    return tf.SparseTensor(indices, placeholder(name, dtype, [None]), shape)


def weights_for(ids):
    return ids.with_values(placeholder("w", tf.float32, [None]))


def sparse_of(dense):
    indices = tf.where(tf.not_equal(dense, -1))
    return tf.SparseTensor(indices, tf.gather_nd(dense, indices), tf.shape(dense, tf.int64))


def dense_inputs(count=MANY):
    return [placeholder(f"x{number}", tf.int64, [None, 1]) for number in range(count)]


def dense_feeds(count=MANY, **special):
    feeds = {f"x{number}": [[number % ROWS], [1]] for number in range(count)} | special
    return {f"{name}:0": value for name, value in feeds.items()}


def safe_lookup(number, ids):
    return tf.nn.safe_embedding_lookup_sparse(table(number), sparse_of(ids))


def gather(number, ids):
    return tf.reshape(tf.gather(table(number), ids), [-1, 2])


def concatenated(lookup, count=MANY):
    def build():
        tf.concat(list(itertools.starmap(lookup, enumerate(dense_inputs(count)))), 1, name="y")

    return graph_def(build)


class Fused:
    def __init__(self, before, outputs=("y:0",), passes="serve"):
        model = gr.from_proto(before, outputs=outputs)
        self.report = gr.run(model, passes)
        self.before, self.after, self.outputs = before, model.to_proto(), list(outputs)
        self.ops = collections.Counter(node.op for node in nodes_of_all(model))
        self.reasons = " ".join(set(reasons(self.report).values()))

    def assert_same(self, *all_feeds, outputs=None, tolerance=1e-5):
        with graph_session(self.before) as old, graph_session(self.after) as new:
            for feeds in all_feeds:
                expected, actual = (s.run(outputs or self.outputs, feeds) for s in (old, new))
                assert_same_values(expected, actual, rtol=tolerance, atol=tolerance / 10)

    def assert_both_fail(self, *all_feeds):
        for graph in (self.before, self.after):
            with graph_session(graph) as session:
                for feeds in all_feeds:
                    with pytest.raises(tf.errors.InvalidArgumentError):
                        session.run(self.outputs, feeds)


def nodes_of_all(model):
    return [node for graph in model.graphs for node in graph]


UNORDERED = {
    "x_indices:0": [[3, 0], [0, 1], [3, 1], [0, 0], [1, 0], [4, 0]],
    "x:0": [4, 1, 2, 3, -1, 2],
    "x_shape:0": [6, 2],
    "w:0": [0.5, -1, 0, 2, 1, 1e-30],
}
NO_ENTRIES = {"x_indices:0": np.zeros((0, 2)), "x:0": [], "x_shape:0": [2, 0], "w:0": []}
NO_ROWS = NO_ENTRIES | {"x_shape:0": [0, 0]}


def tf1_lookup(params, ids, weights, combiner):
    """The ops that TensorFlow 1.4 made, which divided by zero and pruned in one step."""
    keep = tf.greater_equal(ids.values, 0)
    if weights is not None:
        keep = tf.logical_and(keep, tf.greater(weights.values, 0))
        weights, _ = tf.sparse.fill_empty_rows(tf.sparse.retain(weights, keep), 1.0)
    ids, is_empty = tf.sparse.fill_empty_rows(tf.sparse.retain(ids, keep), 0)
    segments = tf.cast(ids.indices[:, 0], tf.int32)
    if weights is None:
        unique, positions = tf.unique(ids.values)
        reduce = getattr(tf.sparse, f"segment_{combiner}".replace("sqrtn", "sqrt_n"))
        result = reduce(tf.raw_ops.Gather(params=params, indices=unique), positions, segments)
    else:
        column = tf.reshape(weights.values, [-1, 1])
        rows = tf.raw_ops.Gather(params=params, indices=ids.values)
        result = tf.math.segment_sum(rows * column, segments)
        if combiner == "mean":
            result /= tf.math.segment_sum(column, segments)
        elif combiner == "sqrtn":
            result /= tf.sqrt(tf.math.segment_sum(tf.pow(column, 2), segments))
    is_empty = tf.tile(tf.reshape(is_empty, [-1, 1]), tf.stack([1, tf.shape(result)[1]]))
    return v1.where(is_empty, tf.zeros_like(result), result)


def tf2_lookup(**options):
    return lambda params, ids, weights, combiner: tf.nn.safe_embedding_lookup_sparse(
        params, ids, weights, combiner, **options
    )


def sharded_lookup(strategy):
    def lookup(params, ids, weights, combiner):
        shards = [params[:3], params[3:]]
        return v1.nn.safe_embedding_lookup_sparse(
            shards, ids, weights, combiner, partition_strategy=strategy
        )

    return lookup


SPELLINGS = {
    "tf1": tf1_lookup,
    "tf2": tf2_lookup(),
    "fast": tf2_lookup(allow_fast_lookup=True),
    "default_id": tf2_lookup(default_id=3),
    "max_norm": tf2_lookup(max_norm=0.5),
    "div": sharded_lookup("div"),
    "mod": sharded_lookup("mod"),
}


@pytest.mark.parametrize(
    ("spelling", "is_merged"),
    [*((name, False) for name in SPELLINGS), ("tf1", True), ("tf2", True)],
)
def test_spellings_with_fed_indices(spelling, is_merged):
    options = list(itertools.product(COMBINERS, (False, True))) * (2 if is_merged else 1)
    if spelling not in ("tf1", "tf2"):
        options = [("mean", False), ("sqrtn", True)]
    outputs = ["y:0"] if is_merged else [f"y{number}:0" for number in range(len(options))]

    def build():
        ids = sparse_input("x")
        weights = weights_for(ids)
        results = [
            SPELLINGS[spelling](table(number), ids, weights if is_weighted else None, combiner)
            for number, (combiner, is_weighted) in enumerate(options)
        ]
        for name, result in zip(
            outputs, [tf.concat(results, 1)] if is_merged else results, strict=True
        ):
            tf.identity(result, name=name.removesuffix(":0"))

    fused = Fused(graph_def(build), outputs)
    assert not fused.reasons or fused.reasons.startswith("too few lookups")
    assert not {"Unique", "Tile", "SegmentSum", "DynamicPartition", "Maximum"} & set(fused.ops)
    reductions = sum(count for op, count in fused.ops.items() if op.startswith("SparseSegment"))
    assert reductions == (1 if is_merged else len(options) // 2)
    fused.assert_same(UNORDERED, NO_ENTRIES, NO_ROWS)
    fused.assert_both_fail(
        UNORDERED | {"x:0": [4, 1, 2, ROWS, -1, 2]},
        UNORDERED | {"x_shape:0": [4, 2]},
    )


def test_contract():
    def lookup(number, ids):
        return (safe_lookup if number < 4 else gather)(number, ids)

    folded = gr.rewrite(concatenated(lookup, 16), FOLD, outputs=["y:0"])
    feeds = {name: np.int64(ids) for name, ids in dense_feeds(16).items()}
    model = assert_pass_contract(folded, "fuse_embeddings", outputs=["y:0"], feeds=feeds)
    assert len(nodes_of(model, "SplitV")) == len(nodes_of(model, "Pack")) == 1


def gather_and_negate(number, ids):
    return -gather(number, ids)


@pytest.mark.parametrize(
    ("lookup", "merged_by", "negative_fails"),
    [(safe_lookup, "SplitV", False), (gather, "Pack", True), (gather_and_negate, "SplitV", True)],
)
def test_an_id_never_reads_a_neighbours_rows(lookup, merged_by, negative_fails):
    fused = Fused(concatenated(lookup, 12))
    assert fused.ops[merged_by] == 1
    negative = [dense_feeds(12, x3=[[id], [0]]) for id in (-1, -2, -(2**63))]
    fused.assert_both_fail(*(dense_feeds(12, x3=[[0], [id]]) for id in (ROWS, 2**32, 2**63 - 1)))
    (fused.assert_both_fail if negative_fails else fused.assert_same)(*negative)


def test_a_hash_with_more_buckets_than_rows_still_fails():
    def lookup(number, ids):
        return gather(number, tf.strings.to_hash_bucket_fast(tf.as_string(ids), ROWS + number))

    fused = Fused(concatenated(lookup, 8))
    assert fused.ops["Fingerprint"] == 1
    fused.assert_both_fail({f"x{number}:0": np.arange(50)[:, None] for number in range(8)})


@pytest.mark.parametrize("lookup", [safe_lookup, gather])
def test_siblings_may_have_different_batch_sizes(lookup):
    def build():
        user, *items = itertools.starmap(lookup, enumerate(dense_inputs(12)))
        tf.multiply(user, tf.add_n(items), name="y")

    fused = Fused(graph_def(build))
    assert fused.ops["SplitV"] == 1
    fused.assert_same(dense_feeds(12, x0=[[2]]))


@pytest.mark.parametrize(
    ("widths", "other_at", "unpacks"),
    [((2,), 0, 0), ((2, 4), 24, 0), ((4, 6, 4), 0, 0), ((2, 4), 7, 2), ((7, 16), 0, 2)],
)
@pytest.mark.parametrize(
    "embed",
    [
        lambda table, ids: tf.gather(table, ids[:, 0]),
        lambda table, ids: tf.squeeze(tf.gather(table, ids), 1),
        lambda table, ids: tf.reduce_mean(tf.gather(table, tf.concat([ids] * 3, 1)), -2),
    ],
    ids=["vector", "squeezed", "pooled"],
)
def test_lookups_side_by_side_are_not_split_again(embed, widths, other_at, unpacks):
    count = 24 * len(widths)

    def build():
        inputs = dense_inputs(count)
        sized = zip(inputs, itertools.cycle(widths))
        parts = [embed(table(n, width=width), ids) for n, (ids, width) in enumerate(sized)]
        parts.insert(other_at * len(widths), tf.cast(inputs[0], tf.float32))
        tf.concat(parts, -1, name="y")

    fused = Fused(graph_def(build))
    assert (fused.ops["SplitV"], fused.ops["Unpack"]) == (0, unpacks)
    feeds = dense_feeds(count)
    fused.assert_same(feeds, dict.fromkeys(feeds, np.zeros((0, 1))))
    fused.assert_both_fail(dense_feeds(count, x3=[[0]], x5=[[0], [1], [2]]))


def test_a_declared_batch_size_of_one_is_not_baked_in():
    def build():
        inputs = [placeholder(f"x{number}", tf.int64, [1, 1]) for number in range(12)]
        tf.concat([tf.gather(table(n), ids) for n, ids in enumerate(inputs * 2)], 1, name="y")

    fused = Fused(graph_def(build))
    assert fused.ops["SplitV"] == 1
    for node in (*fused.before.node, *fused.after.node):
        if node.op == "Placeholder":  # TF Serving feeds a whole batch, whatever is declared.
            node.attr["shape"].shape.dim[0].size = -1
    fused.assert_same(dense_feeds(12))


def test_an_input_with_a_default_can_still_be_fed():
    def lookup(number, ids):
        return gather(number, v1.placeholder_with_default(ids, [None, 1], name=f"z{number}"))

    model = gr.from_proto(before := concatenated(lookup, 12), inputs=["z3:0"], outputs=["y:0"])
    gr.run(model, "serve")
    feeds = {name: ids for name, ids in dense_feeds(12, z3=[[0], [4]]).items() if name != "x3:0"}
    assert len(nodes_of(model, "GatherV2")) == 1
    assert_same_values(run_graph(before, "y:0", feeds), run_graph(model.to_proto(), "y:0", feeds))


def test_an_output_needs_only_the_inputs_that_it_needed():
    def build():
        results = list(itertools.starmap(safe_lookup, enumerate(dense_inputs(2 * MANY))))
        first = tf.concat(results[:MANY], 1, name="first")
        tf.concat([first, *results[MANY:]], 1, name="y")

    fused = Fused(graph_def(build), ["first:0", "y:0"])
    assert fused.ops["SplitV"] == 2
    fused.assert_same(dense_feeds(), outputs=["first:0"])
    fused.assert_same(dense_feeds(2 * MANY))


def test_a_lookup_whose_ids_come_from_its_siblings():
    def build():
        results = list(itertools.starmap(gather, enumerate(dense_inputs(12))))
        best = tf.argmax(tf.add_n(results), 1)[:, None]
        tf.concat([*results, gather(99, best)], 1, name="y")

    Fused(graph_def(build)).assert_same(dense_feeds(12))


def test_ids_of_another_feature_are_not_misaligned():
    def lookup(number, ids):
        entries = sparse_of(ids)
        others = sparse_of(placeholder(f"z{number}", tf.int64, [None, 1]))
        return tf.nn.safe_embedding_lookup_sparse(table(number), entries.with_values(others.values))

    fused = Fused(concatenated(lookup))
    feeds = dense_feeds() | {f"z{number}:0": [[1], [2]] for number in range(MANY)}
    fused.assert_same(feeds)
    fused.assert_both_fail(feeds | {"z0:0": [[1], [2], [3]], "z1:0": [[1]]})


def test_ids_and_weights_that_differ_in_number():
    """Each is left out of a dense input by itself, and the lookup broadcasts what remains."""

    def build():
        results = []
        for number in range(3):
            ids = sparse_of(placeholder(f"x{number}", tf.int64, [1, None]))
            weights = ids.with_values(placeholder(f"w{number}", tf.float32, [None]))
            results.append(tf2_lookup()(table(number), ids, weights, COMBINERS[number]))
        tf.concat(results, 1, name="y")

    def answer(session, ids, weights):
        feeds = {"x0:0": [[1]], "w0:0": [5], "x1:0": [ids], "w1:0": weights}
        try:
            return session.run("y:0", feeds | {"x2:0": [[3, 4]], "w2:0": [6, 7]})
        except tf.errors.InvalidArgumentError:
            return "failed"

    fused = Fused(graph_def(build))
    assert fused.ops["SplitV"] == 1 and fused.ops["Where"] == 3 + 1
    with graph_session(fused.before) as old, graph_session(fused.after) as new:
        for length, count in itertools.product(range(4), repeat=2):
            for ids in itertools.product([2, -2], repeat=length):
                weights = [2, -1, 3][:count]
                assert_same_values(answer(old, ids, weights), answer(new, ids, weights), rtol=1e-5)


def test_tables_are_joined_up_to_a_size():
    passes = f"{FOLD},fuse_embeddings(max_table_bytes={MANY * ROWS * 8})"
    fused = Fused(concatenated(safe_lookup, 2 * MANY + 1), passes=passes)
    tensors = [node.attr["value"].tensor for node in fused.after.node if node.op == "Const"]
    rows = [t.tensor_shape.dim[0].size for t in tensors if t.dtype == tf.float32.as_datatype_enum]
    assert sorted(rows) == [ROWS, MANY * ROWS, MANY * ROWS]
    assert "max_table_bytes" in fused.reasons
    fused.assert_same(dense_feeds(2 * MANY + 1))
    with pytest.raises(gr.UsageError, match="negative"):
        gr.passes.FuseEmbeddings(max_table_bytes=-1)


def test_joining_tables_reads_none_of_them():
    def refuse():
        raise AssertionError("a table was read")

    model = gr.from_proto(gr.rewrite(concatenated(gather, 12), FOLD, outputs=["y"]), outputs=["y"])
    for node in nodes_of(model, "GatherV2"):
        node.inputs[0].node.attrs["value"] = gr.Tensor.lazy(gr.DType.FLOAT32, (10**5, 2), refuse)
    gr.run(model, "fuse_embeddings")
    assert len(nodes_of(model, "GatherV2")) == 1


def test_a_table_with_another_reader_is_not_copied():
    def build():
        tied, (first, *others) = table(99, rows=50), dense_inputs(13)
        results = [tf.gather(tied, first)[:, 0], *itertools.starmap(gather, enumerate(others))]
        tf.matmul(tf.add_n(results), tied, transpose_b=True, name="y")

    fused = Fused(graph_def(build))
    tensors = [node.attr["value"].tensor for node in fused.after.node if node.op == "Const"]
    floats = [t for t in tensors if t.dtype == tf.float32.as_datatype_enum]
    assert sum(t.tensor_shape.dim[0].size for t in floats) == 50 + 12 * ROWS
    fused.assert_same(dense_feeds(13))


def test_a_check_that_a_lookup_waits_for_still_runs():
    def lookup(number, ids):
        check = tf.raw_ops.Assert(condition=tf.reduce_all(ids < 4), data=[number])
        with tf.control_dependencies([check]):
            return safe_lookup(number, ids)

    fused = Fused(concatenated(lookup))
    assert fused.ops["SplitV"] == 1
    fused.assert_same(dense_feeds(x4=[[0], [3]]))
    fused.assert_both_fail(dense_feeds())


def test_lookups_in_tf1_control_flow_are_fused_but_not_merged():
    def build():
        inputs = dense_inputs()

        def branch(seed):
            return lambda: tf.add_n([safe_lookup(seed + n, ids) for n, ids in enumerate(inputs)])

        def step(count, total):
            return count + 1, total + v1.cond(count > 0, branch(0), branch(50))

        v1.disable_control_flow_v2()
        try:
            _, total = v1.while_loop(
                lambda count, _: count < 3,
                step,
                [0, tf.zeros([2, 2])],
                [tf.TensorShape([]), tf.TensorShape([None, 2])],
            )
        finally:
            v1.enable_control_flow_v2()
        tf.identity(total, name="y")

    fused = Fused(graph_def(build), passes=f"{FOLD},fuse_embeddings")
    assert "TF1 control flow" in fused.reasons
    assert not fused.ops["SplitV"] and not fused.ops["Tile"]
    fused.assert_same(dense_feeds(x2=[[-1], [0]]))


def test_a_table_that_a_signature_writes(tmp_path):
    variable = tf.Variable(table(0))

    def function(ids):
        before = tf.nn.safe_embedding_lookup_sparse(variable, sparse_of(ids))
        variable.assign_add(tf.ones_like(variable))
        after = tf.nn.safe_embedding_lookup_sparse(variable, sparse_of(ids), max_norm=2.0)
        return {"y": before + after}

    spec = tf.TensorSpec([None, 2], tf.int64, name="ids")
    source = export(tmp_path / "export", function, spec, variable=variable)
    served, _ = rewritten(source, "serve")
    assert not nodes_of(gr.load(served), "SparseFillEmptyRows")
    calls = [("serving_default", {"ids": ids}) for ids in ([[1, 1], [-1, -2], [4, 0]], [[-1, -1]])]
    # In a Session, Grappler already reorders the export's gather and write.
    expected = run_saved_model(source, calls, grappler=False)
    for loader in LOADERS:
        assert_same_values(expected, run_saved_model(served, calls, loader), rtol=1e-5)


def test_large_shards_stay_apart():
    def build():
        tf.identity(SPELLINGS["div"](table(0), sparse_input("x"), None, "mean"), name="y")
        placeholder("w", tf.float32, [None])

    fused = Fused(graph_def(build), passes=f"{FOLD},fuse_embeddings(max_table_bytes=8)")
    assert "larger than max_table_bytes" in fused.reasons
    assert fused.ops["DynamicPartition"] and not fused.ops["Tile"]
    fused.assert_same(UNORDERED, NO_ENTRIES, NO_ROWS)


def test_ids_of_rank_three():
    def build():
        tf.identity(safe_lookup(0, placeholder("x", tf.int64, [None, None, 2])), name="y")

    fused = Fused(graph_def(build))
    assert not fused.ops["SparseFillEmptyRows"]
    fused.assert_same({"x:0": [[[1, -1], [-1, -1]], [[-3, 2], [4, 0]]]})


def test_half_precision_keeps_its_combiners_apart():
    def lookup(number, ids):
        large = tf.fill([ROWS, 2], np.float16(40000 + 100 * number))
        entries = sparse_of(tf.tile(ids, [1, 2]))
        return tf.nn.safe_embedding_lookup_sparse(
            large, entries, combiner=COMBINERS[1 + number % 2]
        )

    fused = Fused(concatenated(lookup, 2 * MANY))
    assert fused.ops["SplitV"] == 2
    fused.assert_same(dense_feeds(2 * MANY), tolerance=1e-3)


def test_a_lookup_without_guards_only_loses_its_unique():
    def lookup(number, ids):
        return tf.nn.embedding_lookup_sparse([table(number)], sparse_of(ids), None, "mean", 9.0)

    fused = Fused(concatenated(lookup, 2))
    assert not fused.ops["Unique"]
    fused.assert_same(dense_feeds(2, x0=[[-1], [1]]))
    fused.assert_both_fail(dense_feeds(2, x0=[[-2], [1]]))


def filled_lookup(ids, *, prune=True, default_id=0, embed=tf.identity):
    ids = tf.sparse.retain(ids, ids.values >= 0) if prune else ids
    ids, _ = tf.sparse.fill_empty_rows(ids, default_id)
    unique, positions = tf.unique(ids.values)
    return tf.sparse.segment_sum(embed(tf.gather(table(0), unique)), positions, ids.indices[:, 0])


def on_another_task(ids):
    with tf.device("/job:ps"):
        return filled_lookup(ids)


@pytest.mark.parametrize(
    ("lookup", "reason"),
    [
        (lambda ids: filled_lookup(ids, prune=False), "does not drop negative ids"),
        (lambda ids: filled_lookup(ids, default_id=-1), "default id is negative"),
        (lambda ids: filled_lookup(ids, embed=tf.cumsum), "not simply those of its ids"),
        (lambda ids: filled_lookup(ids, embed=lambda x: x[..., None]), "not known to be a matrix"),
        (on_another_task, "on another task"),
    ],
)
def test_near_misses_get_a_reason(lookup, reason):
    fused = Fused(graph_def(lambda: tf.identity(lookup(sparse_input("x")), name="y")))
    assert reason in fused.reasons
    assert not any(op.endswith("WithNumSegments") for op in fused.ops)


def test_gathers_of_unknown_length_get_a_reason():
    def build():
        ids = placeholder("x", tf.int32, [None, None])
        tf.add_n([tf.gather(table(number), ids) for number in range(30)], name="y")

    fused = Fused(graph_def(build))
    assert "unknown sizes" in fused.reasons
    assert fused.ops["GatherV2"] == 30


def test_a_malformed_lookup_is_left_with_a_reason():
    damaged = concatenated(safe_lookup, 2)
    del next(node for node in damaged.node if node.op == "SparseFillEmptyRows").input[-1]
    assert "malformed" in Fused(damaged, passes="fuse_embeddings").reasons


def test_portable_leaves_lookups_as_they_are():
    fused = Fused(concatenated(gather, 12), passes="portable")
    assert fused.ops["GatherV2"] == 12
