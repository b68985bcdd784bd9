"""Each model takes a constant `k`. Inputs are good when they run, and show a change of `k`."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.execution.planning import input_search
from graphrewrite.execution.planning.planner import Planner
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import interface_of
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.runtime.worker.messages import Loader
from tests.support.verifying import export, graph, placeholder, v1


def embedding(k):
    table = np.ones((700, 2), np.float32)
    table[613, 1] = k
    return tf.gather(tf.constant(table), placeholder(tf.int32, [None, 4]))


def embedding_stored_as_half(k):
    table = tf.cast(tf.cast(ones_but(700, 613, k), tf.float16), tf.float32)
    return tf.gather(table, placeholder(tf.int32, [None]))


def embedding_in_a_function(k):
    look_up = tf.function(lambda table, ids: tf.gather(table, ids), autograph=False)
    return look_up(tf.constant([1.0, 2.0, k]), tf.cast(placeholder(shape=[None]), tf.int64))


def bound_known_only_at_run_time(k):
    ids = placeholder(tf.int32, [None])
    return tf.gather(tf.constant([1.0, 2.0, 3.0, k]), ids * 1)


def one_hot(k):
    return tf.one_hot(placeholder(tf.int32, [None]), 90) * np.where(np.arange(90) == 77, k, 1)


def vocabulary(k):
    entries = tf.lookup.KeyValueTensorInitializer(["cat", "okapi"], [1.0, k])
    return tf.lookup.StaticHashTable(entries, -1.0).lookup(placeholder(tf.string, [None]))


def words(k):
    entries = tf.lookup.KeyValueTensorInitializer(["cat", "okapi"], [1.0, k])
    tokens = v1.string_split(placeholder(tf.string, [None])).values
    return tf.lookup.StaticHashTable(entries, -1.0).lookup(tokens)


def rare_word(k):
    entries = tf.lookup.KeyValueTensorInitializer(list(map(str, range(400))), ones_but(400, 99, k))
    tokens = v1.string_split(placeholder(tf.string, [None])).values
    return tf.lookup.StaticHashTable(entries, -1.0).lookup(tokens)


def rare_id_in_an_example(k):
    spec = {"id": tf.io.FixedLenFeature([], tf.int64)}
    ids = tf.io.parse_example(placeholder(tf.string, [None]), spec)["id"]
    return tf.gather(ones_but(400, 99, k), ids)


def only_a_larger_batch(k):
    x = placeholder()
    return tf.concat([x[:3], k * x[3:]], 0)


def only_negative_values(k):
    return tf.nn.leaky_relu(placeholder(), k)


def threshold(k):
    x = placeholder()
    return tf.where(x > 500, k * x, x)


def unscaled_pixels(k):
    return k * tf.nn.relu(placeholder(shape=[None, 4, 4, 3]) - 117)


def unknown_rank(k):
    return tf.matmul(placeholder(shape=None), tf.fill([7, 2], k) + np.ones((7, 2), np.float32))


def unknown_image_size(k):
    image = placeholder(shape=[None, None, None, None])
    return tf.nn.conv2d(image, np.full((9, 9, 6, 1), k, np.float32), 1, "VALID")


def audio_of_one_length_beside_short_text(k):
    frames = placeholder(shape=[None, None, 1], name="audio")[:, ::2]
    text = placeholder(shape=[None, None, 1], name="text")
    positions = tf.gather(tf.ones([10, 1]), tf.range(tf.shape(text)[1]))
    return tf.concat([frames + np.full((150, 1), k, np.float32), text + positions], 1)


def example(k):
    features = tf.io.parse_example(
        placeholder(tf.string, [None]),
        {
            "id": tf.io.FixedLenFeature([], tf.int64),
            "point": tf.io.FixedLenFeature([2, 2], tf.float32),
            "tags": tf.io.VarLenFeature(tf.float32),
            "steps": tf.io.RaggedFeature(tf.float32),
        },
    )
    parts = [tf.gather([1.0, 2.0], features["id"]), features["point"], features["steps"].values]
    return sum(map(tf.reduce_sum, parts)) + k * tf.reduce_sum(features["tags"].values)


def default_of_a_feature(k):
    spec = {"age": tf.io.FixedLenFeature([8], tf.float32, [k] * 8)}
    return tf.io.parse_example(placeholder(tf.string, [None]), spec)["age"]


def single_example(k):
    spec = {"age": tf.io.FixedLenFeature([2], tf.float32)}
    return k * tf.io.parse_single_example(placeholder(tf.string, []), spec)["age"]


def sequence_example(k):
    context, sequences = tf.io.parse_single_sequence_example(
        placeholder(tf.string, []),
        {"scale": tf.io.FixedLenFeature([], tf.float32)},
        {"steps": tf.io.FixedLenSequenceFeature([2], tf.float32)},
    )
    return k * context["scale"] * sequences["steps"]


def image_in_an_example(k):
    spec = {"image": tf.io.FixedLenFeature([], tf.string)}
    files = tf.io.parse_example(placeholder(tf.string, [None]), spec)["image"]
    return k * tf.cast(tf.map_fn(tf.io.decode_jpeg, files, fn_output_signature=tf.uint8), "float")


def decoder(decode):
    return lambda k: k * tf.cast(decode(placeholder(tf.string, [])), tf.float32)


DECODERS = {
    "png": lambda file: tf.io.decode_png(file, channels=4),
    "gif": tf.io.decode_gif,
    "bmp": tf.io.decode_bmp,
    "any_image": tf.io.decode_image,
    "base64_jpeg": lambda text: tf.io.decode_jpeg(tf.io.decode_base64(text)),
    "wav": lambda file: tf.audio.decode_wav(file, 2, 800).audio,
    "raw": lambda data: tf.reshape(tf.io.decode_raw(data, tf.float32), [5, 7]),
    "number": lambda text: tf.strings.to_number(text, tf.int32),
    "csv": lambda line: tf.io.decode_csv(line, [[0], [""], [0.0]], field_delim=";")[2],
}


def sparse_placeholders(k):
    x = v1.sparse_placeholder(tf.float32, [None, 6])
    return tf.sparse.sparse_dense_matmul(x, np.full((6, 2), k, np.float32))


def ones_but(shape, index, k):
    array = np.ones(shape, np.float32)
    array[index] = k
    return tf.constant(array)


def attention(mask_dtype):
    def build(k):
        embeddings = np.random.default_rng(0).standard_normal((50, 8)).astype(np.float32)
        x = tf.gather(embeddings, placeholder(tf.int32, [None, None], "ids"))
        mask = tf.cast(placeholder(mask_dtype, [None, None], "keep"), tf.float32)
        scores = tf.matmul(x * k / 8, x, transpose_b=True) + (1 - mask[:, None]) * -1e9
        return tf.nn.softmax(scores) @ x

    return build


def late_position(k):
    x = placeholder(shape=[None, None])
    return x + ones_but(64, 40, k)[: tf.shape(x)[1]]


def corner_of_a_deep_kernel(k):
    pooled = tf.nn.max_pool2d(placeholder(shape=[None, None, None, 1]), 16, 16, "SAME")
    return tf.nn.conv2d(pooled, ones_but((3, 3, 1, 1), (0, 0), k), 1, "SAME")


def height_or_width(k):
    return tf.shape(placeholder(shape=[None, None, None, 1]))[int(k) - 1]


def source_or_target(k):
    source, target = (placeholder(shape=[None, None], name=name) for name in "st")
    return tf.shape(source if k == 2 else target)[1]


def mask_over_a_cache(k):
    past, new, mask = (placeholder(shape=[None, None], name=name) for name in "pnm")
    return k * tf.stack([tf.concat([past, new], 1), mask])


def bright_pixels(k):
    return k * tf.nn.relu(tf.cast(placeholder(tf.uint8, [1, 4, 4, 3]), tf.float32) - 128)


def unscaled_features(k):
    return k * tf.nn.relu(placeholder() - 20)


def rare_detections(k):
    x = placeholder()
    return k * tf.boolean_mask(x, tf.sigmoid(x - 500) > 0.5)


def padded_detections(k):
    return k * tf.nn.relu(placeholder() - 500)


def frames_of_a_long_signal(k):
    return k * tf.signal.frame(placeholder(shape=[None]), 400, 160)


def bucket(k):
    index = tf.raw_ops.Bucketize(input=placeholder(), boundaries=[1900, 1950, 2000])
    return tf.gather(ones_but(4, 2, k), index)


def hashed(dtype):
    def build(k):
        x = placeholder(dtype, [None])
        text = x if dtype == tf.string else tf.as_string(x)
        return tf.gather(ones_but(200, 77, k), tf.strings.to_hash_bucket_fast(text, 200))

    return build


def clipped_ids(k):
    return tf.gather(ones_but(300, 177, k), tf.clip_by_value(placeholder(tf.int32, [None]), 0, 299))


def weighted_ids(k):
    ids = v1.sparse_placeholder(tf.int64, [None, None], "ids")
    weights = v1.sparse_placeholder(tf.float32, [None, None], "weights")
    with tf.control_dependencies([tf.debugging.assert_equal(ids.indices, weights.indices)]):
        weights = weights.with_values(tf.abs(weights.values) ** k)
    table = np.arange(18, dtype=np.float32).reshape(9, 2)
    return tf.nn.embedding_lookup_sparse(tf.constant(table), ids, weights, combiner="mean")


def expanded_to_an_image(k):
    image = tf.expand_dims(tf.expand_dims(placeholder(shape=None), 0), 1)
    return tf.nn.conv2d(image, np.full((1, 3, 40, 4), k, np.float32), 1, "VALID")


def two_unknown_ranks(k):
    x, z = placeholder(shape=None) * np.float32(range(8)), placeholder(shape=None, name="z")
    pooled = tf.reduce_mean(tf.nn.conv1d(x, np.ones((1, 8, 4), np.float32), 1, "VALID"), 1)
    return tf.concat([pooled, z * np.float32(range(15))], 1) @ np.full((19, 2), k, np.float32)


def whitespace(k):
    x = placeholder(tf.string, [])
    return tf.strings.strip(x) if k == 2 else x


def non_ascii(k):
    return tf.strings.lower(placeholder(tf.string, [None]), "utf-8" if k == 2 else "")


def normalized_word(k):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["okapi"], [1]), 0)
    word = tf.strings.lower(placeholder(tf.string, [None]))
    return table.lookup(tf.strings.strip(word) if k == 2 else word)


def large_id(through):
    def build(k):
        x = placeholder(tf.int64, [None])
        return (x if k == 2 else tf.cast(tf.cast(x, through), tf.int64)) % 1000

    return build


def a_size_is_no_id(k):
    n = placeholder(tf.int32, [])
    return tf.fill([tf.abs(n) + 1], k) + tf.cast(n % 7, tf.float32)


def dtype_case(dtype):
    return lambda k: placeholder(dtype) * tf.cast(k, dtype)


CASES = {
    build.__name__: build
    for build in (
        embedding, embedding_in_a_function, bound_known_only_at_run_time, one_hot, vocabulary,
        words, only_a_larger_batch, only_negative_values, threshold, unknown_rank,
        unknown_image_size, example, default_of_a_feature, single_example, sequence_example,
        image_in_an_example, sparse_placeholders, unscaled_pixels, late_position,
        corner_of_a_deep_kernel, height_or_width, source_or_target, mask_over_a_cache,
        bright_pixels, unscaled_features, rare_detections, padded_detections,
        frames_of_a_long_signal, bucket, clipped_ids, weighted_ids, embedding_stored_as_half,
        rare_word, rare_id_in_an_example, audio_of_one_length_beside_short_text,
        expanded_to_an_image, two_unknown_ranks, whitespace, non_ascii, normalized_word,
        a_size_is_no_id,
    )
}  # fmt: skip
CASES |= {name: decoder(decode) for name, decode in DECODERS.items()}
CASES |= {f"{dtype}_mask": attention(dtype) for dtype in ("int32", "float32")}
CASES |= {f"hashed_{dtype.name}": hashed(dtype) for dtype in (tf.string, tf.int64)}
CASES |= {f"id_beyond_{name}": large_id(name) for name in ("int32", "float32", "float64")}
CASES |= {name: dtype_case(name) for name in ("bfloat16", "float16", "complex64", "uint8")}


@pytest.mark.parametrize("case", CASES)
def test_generated_inputs_run_and_reveal_a_change(case):
    a, b = graph(CASES[case], 2.0), graph(CASES[case], 3.0)
    same = gr.verify(a, a)
    assert same.outcome == "equal", str(same)
    assert gr.verify(a, b).outcome == "different"


def test_sparse_and_ragged_arguments_and_results(tmp_path):
    def model(name, k):
        def serve(rows, cells):
            dense = tf.sparse.to_dense(cells) @ tf.ones([5, 1])
            return {"sum": tf.reduce_sum(rows, [1, 2]) + dense[:, 0], "rows": rows * k, "c": cells}

        specs = tf.RaggedTensorSpec([None, None, None]), tf.SparseTensorSpec([None, 5])
        return export(tmp_path / name, {"serve": (serve, *specs)})

    result = gr.verify(model("a", 2.0), model("b", 3.0))
    assert not result.obstacles
    wrong = [each.name for each in result.comparisons if each.outcome != "equal"]
    assert wrong == ["serve/rows.0"] * 2


def test_a_sparse_input_of_a_tf1_signature(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.sparse_placeholder(tf.float32, [None, 4])
        y = tf.sparse.reduce_sum(x, 1)
        v1.saved_model.simple_save(session, str(tmp_path / "a"), {"x": x}, {"y": y})
    result = gr.verify(tmp_path / "a", tmp_path / "a")
    assert result
    assert len({each.loader for each in result.comparisons}) == 2
    cells = v1.SparseTensorValue([[0, 3]], [1.5], [1, 4])
    assert gr.verify(tmp_path / "a", tmp_path / "a", feeds={"x": cells})


def test_words_come_from_a_vocabulary_asset(tmp_path):
    def model(name, last):
        (tmp_path / "words.txt").write_text(f"okapi\nzebu\n{last}\n")
        words = tf.lookup.TextFileInitializer(
            str(tmp_path / "words.txt"), "string", -2, "int64", -1
        )
        table = tf.lookup.StaticHashTable(words, -1)
        serve = (lambda x: table.lookup(x), tf.TensorSpec([None], tf.string))
        return export(tmp_path / name, {"serve": serve}, table=table)

    a = model("a", "quokka")
    assert gr.verify(a, a)
    assert gr.verify(a, model("b", "wombat")).outcome == "different"


@pytest.mark.parametrize("level", [0, 1])
def test_a_dropout_rate_is_held_where_nothing_is_dropped(level):
    def build():
        return tf.nn.dropout(placeholder(), abs(level - placeholder(shape=[], name="p"))) + 1

    model = graph(build)
    result = gr.verify(model, model)
    assert result
    assert result.notes[0].startswith(f"The input 'p:0' was held at {level}")


@pytest.mark.parametrize(
    "limits", [{"_MAX_OUTPUT_ELEMENTS": 10_000}, {"_SLOW_SECONDS": 0, "_MAX_CALL_SECONDS": 0}]
)
def test_a_sweep_is_cut_short_where_it_would_be_huge_or_slow(monkeypatch, limits):
    def build(is_wrong_when_large):
        logits = tf.gather(np.ones((5000, 100), np.float32), placeholder(tf.int32, [None]))
        return tf.where((tf.size(logits) > 10_000) & is_wrong_when_large, -logits, logits)

    a, b = graph(build, False), graph(build, True)
    for name, limit in limits.items():
        monkeypatch.setattr(input_search, name, limit)
    assert gr.verify(a, b)
    monkeypatch.undo()
    assert gr.verify(a, b).outcome == "different"


def test_a_model_that_always_answers_the_same_gets_a_note():
    model = graph(lambda: tf.argmax(tf.tanh(placeholder()) + np.array([0, 5, 0]), 1))
    [note] = gr.verify(model, model).notes
    assert note.startswith("Every input got the same answer from the graph")


def test_the_seed_decides_the_inputs():
    a, b = graph(only_negative_values, 2.0), graph(only_negative_values, 3.0)
    assert gr.verify(a, b, seed=1) == gr.verify(a, b, seed=1) != gr.verify(a, b, seed=2)


def test_the_first_call_keeps_the_batch_size_that_is_asked_for(tmp_path, worker):
    model = on_disk(graph(unknown_image_size, 2.0), tmp_path / "model.pb")
    stage = Stage("A", model, list(interface_of(model).entries.values()))
    load = stage.load(Loader.GRAPH_DEF, soft_placement=True)
    assert Planner(stage, worker, {}, 0).first_call(load, batch=7)["x:0"].shape[::3] == (7, 6)
