import pytest
import tensorflow as tf

from graphrewrite.ir.storage.tfrecord import is_tfrecord, read_records, write_records

RECORDS = [b"first", b"", bytes(range(256)) * 40]


def test_the_format_is_tensorflows(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "file")) as file:
        for record in RECORDS:
            file.write(record)
    data = (tmp_path / "file").read_bytes()
    assert write_records(RECORDS) == data
    assert list(read_records(data)) == RECORDS
    assert is_tfrecord(data)


@pytest.mark.parametrize("data", [b"", b"{}", b'{"instances": [1, 2, 3]}'])
def test_other_files_are_told_apart(data):
    assert not is_tfrecord(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "record 3 is cut short"),
        (lambda data: data + b"\n", "record 4 is damaged"),
        (lambda data: data.replace(b"first", b"First"), "record 1 is damaged"),
        (lambda data: data[1:], "no uncompressed TFRecord file"),
    ],
)
def test_damage_is_named(damage, message):
    with pytest.raises(ValueError, match=message):
        list(read_records(damage(write_records(RECORDS))))
