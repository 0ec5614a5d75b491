import jax
import numpy as np

from compile_cache.module_hash import module_hash


def hash_of(first, second):
    return module_hash(jax.jit(lambda x: second(first(x))).lower(np.ones(4, np.float32)))


def test_a_callee_counts_by_its_content_alone():
    def double(x):
        return x * 2

    shared, renamed, other = jax.jit(double), jax.jit(lambda x: x * 2), jax.jit(lambda x: x * 3)
    assert hash_of(shared, shared) == hash_of(shared, renamed)
    assert len({hash_of(shared, shared), hash_of(shared, other), hash_of(other, shared)}) == 3
