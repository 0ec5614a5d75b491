"""A layout's grid as the kernel keeps it in shared memory."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats.layouts import GRIDS

# Threads read different copies of an entry, and so meet less often in a memory bank. They never
# meet once the copies fill 128 bytes, but that would take the larger grids past 32 KiB.
_COPIES = {"iq2_xxs": 8, "iq2_xs": 4, "iq2_s": 1, "iq3_xxs": 16, "iq3_s": 8}


class Table(NamedTuple):
    format: str
    copies: int

    @property
    def nbytes(self) -> int:
        grid = GRIDS[self.format]
        return 2 * grid.entries * grid.width * self.copies

    def words(self) -> np.ndarray:
        """uint32: each entry's bfloat16 magnitudes, `copies` times side by side."""
        entries = GRIDS[self.format].magnitudes.astype(jnp.bfloat16).view(np.uint32)
        return np.repeat(entries, self.copies, axis=0).reshape(-1)


def tables_for(formats: Iterable[str]) -> dict[str, Table]:
    """For the matrices that one block reads. A gate and an up with different grids share room."""
    needy = sorted(GRIDS.keys() & formats)
    return {format: Table(format, max(1, _COPIES[format] // len(needy))) for format in needy}


def whole_table(format: str) -> Table:
    """With copies that fill 128 bytes, for a block that has a processor to itself."""
    return Table(format, 128 // (2 * GRIDS[format].width))
