import itertools
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from graphrewrite.errors import ModelError
from graphrewrite.runtime.checkpoint import bundle

NUMBERS = """float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64
    complex64 complex128 bool qint8 quint8 qint32""".split()  # noqa: SIM905
TENSORS = {
    **{
        name: np.arange(6).reshape(2, 3).astype(tf.as_dtype(name).as_numpy_dtype)
        for name in NUMBERS
    },
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 3), np.float32),
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "long": np.random.default_rng(0).integers(0, 256, 200_003, np.uint8),
    "strings/é": np.array([[b"", b"a\0"], [b"\xff" * 300, b"b"]], object),
    "string": np.array(b"one\0", object),
    "no strings": np.zeros(0, object),
}
WHOLE = np.arange(12, dtype=np.float32).reshape(4, 3)


def save(prefix, tensors):
    values = [tf.constant(value, tf.as_dtype(value.dtype)) for value in tensors.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=values,
    )
    return prefix


def restore(prefix, key, dtype, piece=""):
    return tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[key], shape_and_slices=[piece], dtypes=[dtype]
    )[0]


def assert_same(actual, expected):
    actual, expected = (
        np.asarray(value, object if isinstance(value, bytes) else None)
        for value in (actual, expected)
    )
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def contents(prefix):
    return [path.read_bytes() for path in bundle.files(prefix)]


@pytest.fixture
def partitioned(tmp_path):
    """Two shards, each with half of `w`; `w2` has a key that starts alike."""
    parts = [str(tmp_path / "a"), str(tmp_path / "b")]
    for part, start in zip(parts, (0, 2), strict=True):
        tf.raw_ops.SaveV2(
            prefix=part,
            tensor_names=["w", "w2"],
            shape_and_slices=[f"4 3 {start},2:-"] * 2,
            tensors=[WHOLE[start : start + 2], -WHOLE[start : start + 2]],
        )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=str(tmp_path / "in"), delete_old_dirs=False
    )
    return tmp_path / "in"


def test_reads_what_tensorflow_wrote(tmp_path):
    reader = bundle.Reader(save(tmp_path / "c", TENSORS))
    assert set(reader.entries) == set(TENSORS)
    for key, value in TENSORS.items():
        assert_same(reader.read(key), value)
        entry = reader.entries[key]
        assert (entry.dtype, entry.shape) == (tf.as_dtype(value.dtype), value.shape)
    assert reader.entries["float32"].nbytes == 24


def test_writes_the_data_that_tensorflow_writes(tmp_path):
    ours, theirs = tmp_path / "ours", save(tmp_path / "theirs", TENSORS)
    bundle.write(ours, TENSORS.items())
    assert contents(ours)[1] == contents(theirs)[1]
    assert bundle.Reader(ours).entries == bundle.Reader(theirs).entries
    for key, value in TENSORS.items():
        dtype = tf.as_dtype(value.dtype)
        assert_same(restore(ours, key, dtype).numpy(), restore(theirs, key, dtype).numpy())


@pytest.mark.parametrize("count", [0, 2100])
def test_tensorflow_finds_every_key_of_an_index_of_any_size(tmp_path, count):
    bundle.write(tmp_path / "c", ((f"k{i}", np.array(i)) for i in range(count)))
    reader = tf.train.load_checkpoint(str(tmp_path / "c"))
    found = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    assert found == {f"k{i}": i for i in range(count)}
    assert set(bundle.Reader(tmp_path / "c").entries) == set(found)


def test_a_partitioned_variable_is_read_whole_and_kept_in_pieces(partitioned, tmp_path):
    reader = bundle.Reader(partitioned)
    assert len(bundle.files(partitioned)) == 3
    assert set(reader.entries) == {"w", "w2"}
    assert reader.entries["w"] == bundle.BundleEntry(tf.float32, (4, 3), 48, None)
    assert_same(reader.read("w"), WHOLE)

    out = tmp_path / "out"
    bundle.write(out, [("new", np.ones(2, np.int8))], keep=reader, keep_keys=["w"])
    assert len(contents(out)[1]) == 48 + 2
    assert bundle.Reader(out).entries["w"] == reader.entries["w"]
    assert_same(restore(out, "w", tf.float32, "4 3 1,2:-"), WHOLE[1:3])


def test_a_part_is_read_from_its_own_pieces_alone(partitioned):
    reader = bundle.Reader(partitioned)
    assert_same(reader.read("w", np.s_[1:3, 1:3]), WHOLE[1:3, 1:3])
    bundle.files(partitioned)[-1].unlink()
    assert_same(reader.read("w", np.s_[0:2, 0:3]), WHOLE[:2])


@pytest.mark.parametrize("dtype", [np.int32, object])
def test_pieces_of_any_size_are_found(tmp_path, dtype):
    cuts = [0, 63, 64, 128, 8191, 8192, 16385]  # Around the sizes at which a key grows.
    whole = np.arange(cuts[-1]).astype(bytes if dtype is object else dtype).astype(dtype)
    spans = list(itertools.pairwise(cuts))
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "c"),
        tensor_names=["w"] * len(spans),
        shape_and_slices=[f"{len(whole)} {start},{stop - start}" for start, stop in spans],
        tensors=[whole[start:stop] for start, stop in spans],
    )
    assert_same(bundle.Reader(tmp_path / "c").read("w"), whole)


def test_pieces_that_leave_a_gap_are_refused(tmp_path):
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "c"),
        tensor_names=["w"],
        shape_and_slices=["4 3 0,2:-"],
        tensors=[WHOLE[:2]],
    )
    with pytest.raises(ModelError, match="do not add up"):
        bundle.Reader(tmp_path / "c").read("w")


def test_a_variant_is_kept_but_is_no_array(tmp_path):
    value = tf.raw_ops.TensorListFromTensor(tensor=WHOLE, element_shape=[3])
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "in"), tensor_names=["v"], shape_and_slices=[""], tensors=[value]
    )
    reader = bundle.Reader(tmp_path / "in")
    bundle.write(tmp_path / "out", [("a", WHOLE)], keep=reader, keep_keys=["v"])
    restored = restore(tmp_path / "out", "v", tf.variant)
    stacked = tf.raw_ops.TensorListStack(
        input_handle=restored, element_shape=[3], element_dtype=tf.float32
    )
    assert_same(stacked, WHOLE)
    with pytest.raises(ModelError, match="not an array"):
        reader.read("v")


@pytest.mark.parametrize("suffixes", [[""], ["-00000-of-00002", "-00001-of-00002"]])
def test_v1_checkpoints_are_read_and_converted(tmp_path, suffixes):
    paths = [tmp_path / f"old{suffix}" for suffix in suffixes]
    rows = len(WHOLE) // len(paths)
    for i, path in enumerate(paths):
        tf.raw_ops.SaveSlices(
            filename=str(path),
            tensor_names=["w"],
            shapes_and_slices=[f"4 3 {i * rows},{rows}:-"],
            data=[WHOLE[i * rows : (i + 1) * rows]],
        )
    if len(paths) > 1:
        (tmp_path / "old").write_text("another file that has the name of the prefix")
    assert bundle.files(tmp_path / "old") == paths
    reader = bundle.Reader(tmp_path / "old")
    assert reader.entries == {"w": bundle.BundleEntry(tf.float32, (4, 3), 48, None)}
    bundle.write(tmp_path / "new", [], keep=reader, keep_keys=["w"])
    assert_same(restore(tmp_path / "new", "w", tf.float32), WHOLE)

    paths[-1].write_bytes(paths[-1].read_bytes()[9:])
    with pytest.raises(ModelError, match=paths[-1].name):
        bundle.Reader(tmp_path / "old").read("w")


def test_files_are_those_of_this_prefix_only(tmp_path):
    for name in ("m[1]", "m1", "m[1]-2"):
        bundle.write(tmp_path / name, [("w", WHOLE)])
    (tmp_path / "m[1].meta").touch()
    names = [path.name for path in bundle.files(tmp_path / "m[1]")]
    assert names == ["m[1].index", "m[1].data-00000-of-00001"]
    assert bundle.files(tmp_path / "absent" / "m") == bundle.files(tmp_path) == []
    with pytest.raises(ModelError, match="no checkpoint"):
        bundle.Reader(tmp_path / "m")


@pytest.mark.parametrize("key", ["float32", "string"])
@pytest.mark.parametrize("which", [0, 1], ids=["index", "data"])
def test_no_changed_byte_changes_a_value(tmp_path, key, which):
    prefix = save(tmp_path / "c", {key: TENSORS[key]})
    path = bundle.files(prefix)[which]
    good = path.read_bytes()
    for i in range(len(good)):
        path.write_bytes(good[:i] + bytes([good[i] ^ 0x81]) + good[i + 1 :])
        try:
            value = bundle.Reader(prefix).read(key)
        except ModelError as error:
            assert path.name in str(error)
        else:
            assert which == 0  # An index has padding.
            assert_same(value, TENSORS[key])


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda path: os.truncate(path, 5), lambda path: path.write_bytes(bytes(48))],
    ids=["missing", "short", "zeroed"],
)
def test_a_bad_shard_is_named_and_never_copied(partitioned, tmp_path, damage):
    shard = bundle.files(partitioned)[-1]
    damage(shard)
    reader = bundle.Reader(partitioned)
    with pytest.raises(ModelError, match=re.escape(str(shard))):
        reader.read("w")
    with pytest.raises(ModelError, match=re.escape(str(shard))):
        bundle.write(tmp_path / "out" / "c", [], keep=reader, keep_keys=["w"])
    assert not list((tmp_path / "out").iterdir())


def test_keys_must_exist_and_be_distinct(tmp_path):
    reader = bundle.Reader(save(tmp_path / "in", {"weight": WHOLE}))
    with pytest.raises(ModelError, match="Did you mean 'weight'"):
        reader.read("wieght")
    with pytest.raises(ModelError, match="'weight' is already taken"):
        bundle.write(tmp_path / "out", [("weight", WHOLE)], keep=reader, keep_keys=["weight"])


def test_a_checkpoint_can_replace_its_source(tmp_path):
    prefix = save(tmp_path / "c", {"old": WHOLE})
    bundle.write(prefix, [("new", -WHOLE)], keep=bundle.Reader(prefix), keep_keys=["old"])
    assert_same(restore(prefix, "old", tf.float32), WHOLE)
    assert_same(restore(prefix, "new", tf.float32), -WHOLE)


def test_each_tensor_is_released_before_the_next_is_made(tmp_path):
    made = []

    def make():
        assert all(reference() is None for reference in made)
        made.append(weakref.ref(array := np.ones(9)))
        return array

    bundle.write(tmp_path / "c", ((key, make()) for key in "abc"))
    assert len(made) == 3


def test_copying_needs_no_tensorflow_and_gives_the_same_bytes(tmp_path):
    source = save(tmp_path / "in", {key: TENSORS[key] for key in ("float32", "string", "qint8")})
    script = """if True:
        import pathlib, sys
        from graphrewrite.runtime.checkpoint import bundle
        reader = bundle.Reader(pathlib.Path(sys.argv[1]))
        tensors = [("copy", reader.read("string"))]
        bundle.write(pathlib.Path(sys.argv[2]), tensors, keep=reader, keep_keys={*reader.entries})
        print("tensorflow" in sys.modules)
    """
    for name in ("first", "second"):  # The first run may have to fill the schema cache.
        command = [sys.executable, "-c", script, source, tmp_path / name]
        imported = subprocess.check_output(command, text=True)
    assert imported == "False\n"
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


def corpus_checkpoints():
    if not (corpus := os.environ.get("GRAPHREWRITE_CORPUS")):
        return []
    models = Path(corpus, "models")
    found = [path.with_suffix("") for path in models.rglob("*.index")]
    found.append(models / "serving-session-bundle-tf012" / "export")
    return [pytest.param(path, id=path.relative_to(models).parts[0]) for path in sorted(found)]


@pytest.mark.parametrize("prefix", corpus_checkpoints())
def test_corpus_checkpoints_read_and_copy_as_tensorflow_sees_them(prefix, tmp_path):
    reader = bundle.Reader(prefix)
    bundle.write(tmp_path / "c", [], keep=reader, keep_keys=reader.entries)
    original = tf.train.load_checkpoint(str(bundle.files(prefix)[0]).removesuffix(".index"))
    copy = tf.train.load_checkpoint(str(tmp_path / "c"))
    shapes = {key: list(entry.shape) for key, entry in reader.entries.items()}
    assert shapes == original.get_variable_to_shape_map() == copy.get_variable_to_shape_map()
    for key in shapes:
        assert_same(reader.read(key), original.get_tensor(key))
        assert_same(copy.get_tensor(key), original.get_tensor(key))
