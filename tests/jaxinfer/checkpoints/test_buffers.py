import numpy as np
import pytest

from jaxinfer.checkpoints import buffers, tensors
from jaxinfer.errors import CheckpointError

SHAPE = (1024, 1024)


def test_memory_is_reused_only_once_every_view_is_gone():
    with buffers.reusing_memory():
        first = buffers.empty(SHAPE, np.float32)
        first[:] = 7
        view = first[5:].view(np.int32).T[::2]
        del first
        other = buffers.empty(SHAPE, np.float32)
        other[:] = 0
        assert (view.view(np.float32) == 7).all()
        del view
        again = buffers.empty(SHAPE, np.float32)
        assert (again == 7).all()
        assert again.ctypes.data % 64 == 0


def test_no_memory_is_kept_for_other_sizes_or_after_the_load():
    with buffers.reusing_memory():
        [spare] = buffers._loads.values()
        buffers.empty(SHAPE, np.float32)
        assert sum(map(len, spare.values())) == 1
        late = buffers.empty(SHAPE, np.float16)
        assert not spare
    del late
    assert not spare
    assert not buffers._loads


def test_a_large_read_is_whole_and_notices_a_short_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_THREAD_BYTES", 1000)
    data = np.random.default_rng(0).bytes(12_345)
    (path := tmp_path / "file").write_bytes(data)
    assert tensors.read_bytes(path, 11, 12_300).tobytes() == data[11:12_311]
    with pytest.raises(CheckpointError, match="truncated"):
        tensors.read_bytes(path, 46, 12_300)
