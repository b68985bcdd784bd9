import numpy as np
import pytest

from graphrewrite.errors import ModelError
from graphrewrite.runtime.checkpoint import bundle

TENSORS = {
    "texts": np.array([b"a", b"bc", b""], object),
    "matrix": np.arange(21, dtype="float32").reshape(7, 3),
}


@pytest.fixture
def reader(tmp_path):
    bundle.write(tmp_path / "checkpoint", TENSORS.items())
    return bundle.Reader(tmp_path / "checkpoint")


@pytest.mark.parametrize("key", TENSORS)
def test_blocks_add_up_to_the_tensor(reader, key):
    blocks = list(reader.read_blocks(key, 2))
    assert [len(block) for block in blocks[-2:]] == [2, 1]
    np.testing.assert_array_equal(np.concatenate(blocks), TENSORS[key])


@pytest.mark.parametrize(("ending", "message"), [(b"!", "checksum"), (b"", "cut short")])
def test_damage_is_found(reader, ending, message):
    data = bundle.files(reader.prefix)[1]
    data.write_bytes(data.read_bytes()[:-1] + ending)
    with pytest.raises(ModelError, match=message):
        list(reader.read_blocks("matrix", 2))
