import jax
import jax.numpy as jnp

from pallas_kernels import HOPPER, gated_matmul
from tests.support.kernels import lower_for_cuda, lowers_kernels
from tests.support.weights import weight_type


@lowers_kernels
def test_searching_by_group_finds_the_layouts_that_one_search_does(monkeypatch):
    from pallas_kernels.lowering import layouts

    by_group, sizes = layouts.layout_inference.find_assignments_for, []
    (whole,) = by_group.args

    def both(unknowns, system, **options):
        got, fuel = by_group(unknowns, system, **options)
        assert got == whole(unknowns, system, **options)[0]
        sizes.append(len(got))
        return got, fuel

    monkeypatch.setattr(layouts.layout_inference, "find_assignments_for", both)
    weight = weight_type((896, 1792), "q5_k", HOPPER)  # No other test has lowered this shape.
    x = jax.ShapeDtypeStruct((8, 1792), jnp.bfloat16)
    lower_for_cuda(gated_matmul, x, weight, weight, prefill=False)
    assert max(sizes) > 50
