"""Seeded recommenders, built as users build them, answer awkward requests as their exports do."""

import collections
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from tests.support.graphs import nodes_of, rewritten
from tests.support.loaders import LOADERS, assert_same_values, run_saved_model
from tests.support.versions import HAS_KERAS_3

v1 = tf.compat.v1
WORDS = [b"", b"a", b"b", b"c", b"unknown", b"\xff", b"a word that is too long to be held inline"]
WEIGHTS = [0.0, -1.0, 1e-30, 0.5, 1.0, 3.0]
ROWS = 7


def poisoned(shape, dtype=None, **_):
    """A table whose first row, which stands in for the ids of an empty row, must not leak."""
    table = np.random.default_rng(list(shape)).normal(size=shape).astype("float32")
    table[0] = np.resize([np.nan, np.inf], shape[1])
    return tf.constant(table) + tf.random.normal(shape, seed=1)


class Features:
    """Random feature columns, and for each feature the values that a request may have."""

    def __init__(self, seed, fc):
        self.random, self.fc = random.Random(seed), fc
        self.choices = {}

    def key(self, choices):
        self.choices[key := f"f{len(self.choices)}"] = choices
        return key

    def hashed(self, rows=None):
        is_text = self.random.random() < 0.7
        key = self.key(WORDS if is_text else [-1, -5, 0, 2**40])
        rows = rows or self.random.choice([5, 11, 1000])
        return self.fc.categorical_column_with_hash_bucket(
            key, rows, tf.string if is_text else tf.int64
        )

    def vocabulary(self):
        options = self.random.choice([{}, {"default_value": 1}, {"num_oov_buckets": 3}])
        words = ["c", "b", "a"][: self.random.randint(2, 3)]
        return self.fc.categorical_column_with_vocabulary_list(self.key(WORDS), words, **options)

    def identity(self):
        default = self.random.choice([None, 2])
        key = self.key([-1, -3, 1, ROWS - 1, *([ROWS] if default else [])])
        return self.fc.categorical_column_with_identity(key, ROWS, default)

    def bucketized(self):
        numbers = self.fc.numeric_column(
            self.key([-9.0, 0.0, 0.7, 9.0]), self.random.choice([1, 2])
        )
        return self.fc.bucketized_column(numbers, [0, self.random.choice([0.5, 1])])

    def weighted(self):
        ids = self.random.choice([self.hashed, self.vocabulary, self.identity])()
        self.choices[f"{ids.key}_weights"] = WEIGHTS
        return self.fc.weighted_categorical_column(ids, f"{ids.key}_weights")

    def crossed(self):
        return self.fc.crossed_column([self.key(WORDS), self.key(WORDS)], 13)

    def categorical(self):
        kinds = [self.hashed, self.vocabulary, self.identity, self.bucketized, self.weighted]
        return [kind() for kind in kinds for _ in range(2)]

    def options(self):
        return {
            "dimension": self.random.choice([2, 2, 2, 2, 3]),
            "combiner": self.random.choice(["sum", "mean", "sqrtn"]),
            "initializer": poisoned,
            "max_norm": self.random.choice([None, None, None, 1.0, 0.5]),
        }

    def dense(self):
        columns = [self.fc.embedding_column(ids, **self.options()) for ids in self.categorical()]
        kinds = [
            self.hashed,
            self.vocabulary,
            self.vocabulary,
            self.identity,
            self.identity,
            self.hashed,
        ]
        return columns + [self.fc.indicator_column(kind()) for kind in kinds]

    def examples(self, spec, count, lengths=(0, 1, 1, 2, 11)):
        examples = [tf.train.Example() for _ in range(count)]
        for example in examples:
            drawn = collections.defaultdict(lambda: self.random.choice(lengths))
            for key, kind in spec.items():
                is_fixed = isinstance(kind, tf.io.FixedLenFeature)
                length = kind.shape[0] if is_fixed else drawn[key.removesuffix("_weights")]
                field = {tf.string: "bytes", tf.int64: "int64", tf.float32: "float"}[kind.dtype]
                values = getattr(example.features.feature[key], f"{field}_list").value
                values.extend(self.random.choices(self.choices[key], k=length))
        return np.array([example.SerializeToString() for example in examples], object)


def assert_served_alike(export, requests):
    """Returns the served model, after a check that serving it again fuses nothing more."""
    served, report = rewritten(export, "serve")
    calls = [("serving_default", request) for request in requests]
    expected = run_saved_model(export, calls, grappler=False)
    for loader in LOADERS:
        actual = run_saved_model(served, calls, loader)
        assert_same_values(expected, actual, rtol=1e-5, atol=1e-6, where=f"{loader} loader, call")
    fusion, *_ = [entry for entry in report.passes if entry.name == "fuse_embeddings"]
    assert all(skip.reason.startswith("too few lookups") for skip in fusion.skips)
    assert fusion.counts["lookups merged"]
    again = gr.run(gr.load(served), "serve")
    assert not any(entry.changed for entry in again.passes if entry.name == "fuse_embeddings")
    return gr.load(served)


@pytest.mark.parametrize(
    ("seed", "is_linear", "shards"), [(0, False, 1), (1, False, 2), (2, True, 1)]
)
def test_feature_columns_over_examples(tmp_path, seed, is_linear, shards):
    features = Features(seed, v1.feature_column)
    partitioner = v1.fixed_size_partitioner(shards) if shards > 1 else None
    with tf.Graph().as_default(), v1.Session() as session:
        if is_linear:
            columns = [*features.categorical(), features.crossed()]
        else:
            pair = [features.hashed(9), features.hashed(9)]
            shared = v1.feature_column.shared_embedding_columns(pair, **features.options())
            columns = features.dense() + shared
        spec = v1.feature_column.make_parse_example_spec(columns)
        examples = v1.placeholder(tf.string, [None])
        parsed = v1.parse_example(examples, spec)
        with v1.variable_scope("model", partitioner=partitioner):
            if is_linear:
                combiner = features.random.choice(["sum", "mean", "sqrtn"])
                y = v1.feature_column.linear_model(parsed, columns, 2, combiner)
            else:
                y = v1.feature_column.input_layer(parsed, columns)
        session.run(v1.global_variables_initializer())
        if is_linear:  # Its weights start as zeros.
            session.run(
                [
                    w.assign(tf.random.normal(w.shape, seed=n))
                    for n, w in enumerate(v1.global_variables())
                ]
            )
        v1.saved_model.simple_save(
            session, str(tmp_path / "export"), {"x": examples}, {"y": y}, v1.tables_initializer()
        )
    batches = [features.examples(spec, size) for size in (1, 1, 9)]
    batches.append(features.examples(spec, 2, lengths=[0]))
    if not is_linear:  # A linear model cannot reshape an empty batch.
        batches.append(features.examples(spec, 0))
    model = assert_served_alike(tmp_path / "export", [{"x": batch} for batch in batches])
    assert not nodes_of(model, "SparseFillEmptyRows", "Unique", "SparseReshape", "OneHot")


@pytest.mark.parametrize("seed", [4])
def test_dense_features_over_dense_inputs(tmp_path, seed):
    features = Features(seed, tf.feature_column)
    columns = features.dense()
    spec = tf.feature_column.make_parse_example_spec(columns)
    inputs = {
        key: tf_keras.Input(getattr(kind, "shape", (1,)), dtype=kind.dtype, name=key)
        for key, kind in spec.items()
    }
    model = tf_keras.Model(inputs, tf_keras.layers.DenseFeatures(columns)(inputs))
    model.export(str(tmp_path / "export"))

    def request(batch_size):
        # An empty string, a -1 and a zero weight are left out, each by itself. Beyond one example,
        # the export fails unless as many ids as weights remain.
        def allowed(key):
            is_paired = batch_size > 1 and f"{key.removesuffix('_weights')}_weights" in spec
            return [v for v in features.choices[key] if not is_paired or v not in (b"", -1, 0.0)]

        return {
            key: np.array(
                features.random.choices(allowed(key), k=batch_size * x.shape[1]), object
            ).reshape(batch_size, x.shape[1])
            for key, x in inputs.items()
        }

    served = assert_served_alike(tmp_path / "export", list(map(request, (0, 1, 1, 1, 1, 1, 9))))
    assert not nodes_of(served, "SparseFillEmptyRows", "Unique", "SparseReshape", "OneHot")


@pytest.mark.parametrize(("seed", "library"), [(5, keras), (6, tf_keras)], ids=["keras3", "keras2"])
def test_keras_layers(tmp_path, seed, library):
    choose, layers = random.Random(seed).choice, library.layers
    # Keras 3 counts a negative id from the end of its table.
    ids = [1, ROWS - 1, *([-1, -ROWS] if library is keras and HAS_KERAS_3 else [])]
    kinds = [
        ("string", WORDS, lambda: layers.Hashing(choose([3, 5, ROWS]))),
        ("string", WORDS, lambda: layers.Hashing(ROWS, mask_value="", salt=choose([None, 1]))),
        ("int64", [-4, 0, 2**40], lambda: layers.Hashing(choose([5, ROWS]))),
        (
            "string",
            WORDS,
            lambda: layers.StringLookup(
                vocabulary=["b", "a"], mask_token="", num_oov_indices=choose([1, 2, 3])
            ),
        ),
        ("int64", [-1, 3, 8], lambda: layers.IntegerLookup(vocabulary=[choose([3, 4]), 8])),
        ("int32", ids, layers.Identity),
    ]
    inputs, choices, embedded = {}, {}, []
    shape, pooling = choose([((1,), layers.Flatten), ((3,), layers.GlobalAveragePooling1D)])
    for number, (dtype, values, encoder) in enumerate(kinds * 4):
        key = f"f{number}"
        inputs[key], choices[key] = library.Input(shape, dtype=dtype, name=key), values
        table = layers.Embedding(ROWS, choose([2, 3]), embeddings_initializer=poisoned)
        embedded.append(pooling()(table(encoder()(inputs[key]))))
    library.Model(inputs, layers.Concatenate()(embedded)).export(str(tmp_path / "export"))

    def request(batch_size):
        return {
            key: np.array([choose(values) for _ in range(batch_size * shape[0])], object).reshape(
                batch_size, *shape
            )
            for key, values in choices.items()
        }

    served = assert_served_alike(tmp_path / "export", list(map(request, (0, 1, 9))))
    # Both signatures read one table of each width.
    constants = [node.attrs["value"] for node in nodes_of(served, "Const")]
    tables = [t for t in constants if t.dtype is gr.DType.FLOAT32 and len(t.shape) == 2]
    assert sorted(table.shape[1] for table in tables) == [2, 3]
    assert sum(table.shape[0] for table in tables) == ROWS * len(inputs)
