"""Arrays in, arrays out. Each op has a public function, a `jax.numpy` reference and a kernel.

An op's `choose_*` function picks between the last two, from a `Target` and the op's static shapes.

Every op keeps one rule: a row's bits do not depend on the rows that travel with it.

Axis letters: B sequences, W tokens a sequence, M = B * W rows, K inputs, N outputs, S partial
sums, H query heads, J key/value heads, D head size, P pages, E experts.
"""

from pallas_kernels.arrays import rounded, spread
from pallas_kernels.attention import choose_paged_attention, paged_attention
from pallas_kernels.attention.mask import CAUSAL, AttentionMask
from pallas_kernels.experts import can_mix_alone, mix_alone, mix_experts
from pallas_kernels.experts.glu import BiasedGlu
from pallas_kernels.formats.encodings import encoded_types
from pallas_kernels.formats.random import random_encoded
from pallas_kernels.kv_formats import KV_FORMATS
from pallas_kernels.latent import (
    choose_latent_attention,
    choose_latent_store,
    latent_attention,
    latent_store,
)
from pallas_kernels.logprobs import choose_logprobs, logprobs
from pallas_kernels.mailbox import can_post, choose_post, post
from pallas_kernels.matmul import choose_matmul, gated_matmul, matmul, squared_matmul
from pallas_kernels.norm import add_norm, add_up, choose_add_norm
from pallas_kernels.packing import decode, pack, repack
from pallas_kernels.partials import Partials, total
from pallas_kernels.pool import PAGE_SIZE, Pool, latent_pool_type, pool_type
from pallas_kernels.recurrent import recur
from pallas_kernels.recurrent.shapes import (
    Recurrence,
    RecurrentState,
    RecurrentWeights,
    Runs,
    Waits,
    choose_recur,
    recurrent_state_type,
)
from pallas_kernels.rope import choose_rope_store, rope_store
from pallas_kernels.routing import Routing, can_route_beside, choose_route, route, route_beside
from pallas_kernels.sampling import Filters, choose_sample, sample
from pallas_kernels.segments import choose_segment_attention, segment_attention
from pallas_kernels.target import HOPPER, PORTABLE, Choice, Target
from pallas_kernels.weights import Experts, Matrix, Weight, stack
