"""Log-probabilities of each row's token, and of its likeliest ones."""

import functools

import jax

from pallas_kernels.logprobs import reference
from pallas_kernels.logprobs.reference import Logprobs
from pallas_kernels.target import Choice, Target

__all__ = ["Logprobs", "choose_logprobs", "logprobs"]


def choose_logprobs(target: Target) -> Choice:
    return target.choose("logprobs")


@functools.partial(jax.jit, static_argnames=("most", "candidates", "target"))
def logprobs(
    logits: jax.Array,
    tokens: jax.Array,
    wanted: jax.Array,
    *,
    most: int,
    candidates: int,
    target: Target,
) -> Logprobs:
    """Under the softmax of float32 `logits` [B or more, V], for int32 `tokens` [B].

    wanted      int32 [B]: how many each row needs, which is its token's and then up to `most` of
                the likeliest. The others are 0, and cost the kernel nothing.
    candidates  Only the ids below this can be among the likeliest. Ties go to the lower id.
    """
    if not choose_logprobs(target).kernel:
        return reference.logprobs(logits[: len(tokens)], tokens, wanted, most, candidates)
    from pallas_kernels.logprobs import kernel

    return kernel.logprobs(logits, tokens, wanted, most, candidates, target)
