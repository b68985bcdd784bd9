"""Recommenders with random weights, and requests for them.

    model = MODELS["mixed_columns"](count=100)
    model.export(folder)
    feeds = model.request(batch_size=32, rng=np.random.default_rng(0))  # By signature input key.

Each has `count` categorical features with tables of `rows` rows, and then dense layers of 256, 64
and 1 units.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

UNITS = (256, 64, 1)
VOCABULARY_SIZE = 50
IDS_PER_FEATURE = (0, 1, 1, 1, 2, 3)  # One of these is drawn for each feature of each example.


@dataclass(frozen=True, kw_only=True)
class HashedColumns:
    """Hashed embedding columns of width 8 over tf.Example, through `input_layer`."""

    count: int = 100
    rows: int = 2000
    runs_in_onnx_runtime: ClassVar[bool] = False  # It cannot parse tf.Example.

    def columns(self) -> list:
        import tensorflow as tf

        fc = tf.feature_column
        return [
            fc.embedding_column(fc.categorical_column_with_hash_bucket(f"f{i}", self.rows), 8)
            for i in range(self.count)
        ]

    def export(self, folder: Path) -> None:
        import tensorflow as tf

        v1 = tf.compat.v1
        with tf.Graph().as_default(), v1.Session() as session:
            v1.set_random_seed(0)
            columns = self.columns()
            examples = v1.placeholder(tf.string, [None], name="examples")
            spec = v1.feature_column.make_parse_example_spec(columns)
            x = v1.feature_column.input_layer(v1.parse_example(examples, spec), columns)
            for number, units in enumerate(UNITS):
                kernel = v1.get_variable(f"kernel_{number}", [x.shape[1], units])
                x = tf.nn.bias_add(x @ kernel, v1.get_variable(f"bias_{number}", [units]))
                x = tf.nn.relu(x) if units > 1 else x
            session.run(v1.global_variables_initializer())
            signature = v1.saved_model.predict_signature_def({"examples": examples}, {"score": x})
            builder = v1.saved_model.Builder(str(folder))
            builder.add_meta_graph_and_variables(
                session, ["serve"], {"serving_default": signature}, main_op=v1.tables_initializer()
            )
            builder.save()

    def request(self, batch_size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        import tensorflow as tf

        with tf.Graph().as_default():
            spec = tf.compat.v1.feature_column.make_parse_example_spec(self.columns())
        examples = [tf.train.Example() for _ in range(batch_size)]
        for example in examples:
            lengths: dict[str, int] = {}
            for key, kind in spec.items():
                feature = example.features.feature[key]
                # A weighted column has as many weights as ids.
                length = lengths.setdefault(
                    key.removesuffix("_weights"), rng.choice(IDS_PER_FEATURE)
                )
                numbers = rng.integers(VOCABULARY_SIZE + 5, size=length)
                if isinstance(kind, tf.io.FixedLenFeature):
                    feature.float_list.value.extend(rng.normal(size=kind.shape))
                elif kind.dtype == tf.string:
                    feature.bytes_list.value.extend(b"word%d" % number for number in numbers)
                elif kind.dtype == tf.int64:
                    feature.int64_list.value.extend(numbers % VOCABULARY_SIZE)
                else:
                    feature.float_list.value.extend(rng.uniform(0.1, 2, size=length))
        return {"examples": np.array([each.SerializeToString() for each in examples], object)}


@dataclass(frozen=True, kw_only=True)
class MixedColumns(HashedColumns):
    """Equal shares of hashed, vocabulary, identity, bucketized, weighted, shared and indicator
    columns, with each combiner and widths of 4, 8 and 16."""

    def columns(self) -> list:
        import tensorflow as tf

        fc = tf.compat.v1.feature_column
        words = [f"word{number}" for number in range(VOCABULARY_SIZE)]

        def hashed(key):
            return fc.categorical_column_with_hash_bucket(key, self.rows)

        def vocabulary(key):
            return fc.categorical_column_with_vocabulary_list(key, words, num_oov_buckets=2)

        def identity(key):
            return fc.categorical_column_with_identity(key, self.rows)

        def bucketized(key):
            return fc.bucketized_column(fc.numeric_column(key), list(np.linspace(-2, 2, 9)))

        def weighted(key):
            return fc.weighted_categorical_column(hashed(key), f"{key}_weights")

        columns: list = []
        options = itertools.cycle(itertools.product((4, 8, 16), ("mean", "sum", "sqrtn")))
        while len(columns) < self.count:
            for kind in (hashed, vocabulary, identity, bucketized, weighted):
                columns.append(fc.embedding_column(kind(f"f{len(columns)}"), *next(options)))
            pair = [hashed(f"f{len(columns) + offset}") for offset in range(2)]
            columns += fc.shared_embedding_columns(pair, *next(options))
            columns.append(fc.indicator_column(vocabulary(f"f{len(columns)}")))
            next(options)  # Seven steps through nine options give every kind every option.
        return columns[: self.count]


@dataclass(frozen=True, kw_only=True)
class KerasEmbeddings:
    """Keras 3 `Embedding` layers of widths 8 and 16, each with an input of its own."""

    count: int = 100
    rows: int = 2000
    input_dtype: ClassVar[str] = "int64"
    runs_in_onnx_runtime: ClassVar[bool] = True

    def ids(self, feature):
        return feature

    def export(self, folder: Path) -> None:
        import keras

        keras.utils.set_random_seed(0)
        layers = keras.layers
        names = [f"f{i}" for i in range(self.count)]
        inputs = {name: keras.Input((1,), dtype=self.input_dtype, name=name) for name in names}
        embedded = [
            layers.Flatten()(layers.Embedding(self.rows, width)(self.ids(feature)))
            for feature, width in zip(inputs.values(), itertools.cycle((8, 16)))
        ]
        x = layers.Concatenate()(embedded)
        for units in UNITS:
            x = layers.Dense(units, activation="relu" if units > 1 else None)(x)
        keras.Model(inputs, x).export(str(folder), verbose=False)

    def request(self, batch_size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {f"f{i}": rng.integers(self.rows, size=(batch_size, 1)) for i in range(self.count)}


@dataclass(frozen=True, kw_only=True)
class KerasHashing(KerasEmbeddings):
    """The same over strings, with a `Hashing` layer before each `Embedding`."""

    input_dtype: ClassVar[str] = "string"
    runs_in_onnx_runtime: ClassVar[bool] = False  # It lacks TensorFlow's string hash.

    def ids(self, feature):
        import keras

        return keras.layers.Hashing(self.rows)(feature)

    def request(self, batch_size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        as_word = np.frompyfunc(b"word%d".__mod__, 1, 1)
        return {key: as_word(ids) for key, ids in super().request(batch_size, rng).items()}


MODELS = {
    "hashed_columns": HashedColumns,
    "mixed_columns": MixedColumns,
    "keras_hashing": KerasHashing,
    "keras_embeddings": KerasEmbeddings,
}
