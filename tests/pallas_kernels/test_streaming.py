import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import HOPPER, matmul, paged_attention
from tests.pallas_kernels.test_attention import inputs
from tests.support.kernels import lower_for_cuda, lowers_kernels, normal
from tests.support.weights import weight_type

pytestmark = lowers_kernels


@pytest.fixture
def marked(monkeypatch):
    """For each copy that is offered the hint, whether its instruction then has it."""
    from pallas_kernels.lowering import reuse, streaming

    reuse._lowered.clear()  # Another test may have lowered the same kernel.
    found, mark = [], streaming._mark

    def record(op):
        mark(op)
        found.append("L2::cache_hint" in str(streaming._last_op()))

    monkeypatch.setattr(streaming, "_mark", record)
    return found


@pytest.mark.parametrize("format", ["bfloat16", "q4_k"])
def test_only_weights_that_are_read_once_are_marked_for_eviction(format, marked):
    w = weight_type((256, 512), format, HOPPER)
    for rows, want in ((256, []), (8, [True, True])):  # The first fetch, and the loop's.
        lower_for_cuda(matmul, jax.ShapeDtypeStruct((rows, 512), jnp.bfloat16), w, prefill=False)
        assert marked == want


@pytest.mark.parametrize(
    ("rows", "inputs", "want"), [(8, 5120, True), (16, 5120, False), (8, 4096, False)]
)
def test_a_long_product_of_few_rows_prefetches_whole_steps(rows, inputs, want):
    x, w = jax.ShapeDtypeStruct((rows, inputs), jnp.bfloat16), (8192, inputs)
    text = lower_for_cuda(matmul, x, weight_type(w, "q4_k", HOPPER), prefill=False)
    step = 64 * 144  # A Q4_K block of 256 inputs for each of a panel's outputs.
    assert (f"prefetch.L2.global.L2::cache_hint [$1], {step}," in text) == want


def test_only_pages_that_are_read_once_are_marked_for_eviction(marked):
    def lower(heads, width, prefill):
        args = inputs(normal(0, 1, width, heads, 128, dtype=jnp.bfloat16), 1, [64], HOPPER)
        lower_for_cuda(paged_attention, *args, heads=heads, width=width, prefill=prefill)

    lower(2, 64, prefill=True)
    lower(12, 6, prefill=False)  # Two tiles of queries read each page.
    assert not marked
    lower(2, 1, prefill=False)
    assert marked == [True, True, True, False]  # Queries, two fetches of pages, and the store.
