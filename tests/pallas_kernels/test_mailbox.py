import jax
import numpy as np

from pallas_kernels.mailbox import pinned


def test_pinned_memory_is_a_copy_however_the_values_are_aligned():
    memory = np.arange(512, dtype=np.int32)
    for first in range(16):  # One of these starts at a multiple of 64 bytes.
        values = memory[first:][:256]
        copies = [pinned(values, jax.devices()[0]) for _ in range(2)]
        assert len({values.ctypes.data, *(one.unsafe_buffer_pointer() for one in copies)}) == 3
        np.testing.assert_array_equal(copies[0], values)
