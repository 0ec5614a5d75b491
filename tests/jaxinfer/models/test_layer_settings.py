from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.layers.batch import Batch, Capacity
from jaxinfer.layers.shapes import AttentionShape, Rope
from jaxinfer.models.decoder import Decoder
from tests.support.checkpoints import write_tiny
from tests.support.drafting import PREFILL, provider


def test_each_layer_turns_by_its_own_rope(tmp_path):
    checkpoint = open_checkpoint(str(write_tiny(tmp_path, "qwen3")))
    other = checkpoint.config.replace_mixers(AttentionShape, rope=Rope(32, 50.0))
    config = replace(other, blocks=(checkpoint.config.blocks[0], other.blocks[1]))
    tokens = np.random.default_rng(0).integers(3, 331, (1, 64))

    @jax.jit
    def logits(model):
        zero = jnp.zeros(1, int)
        batch = Batch(tokens, zero, zero, zero[None], PREFILL, zero + 64)
        states = [jnp.zeros_like(b.mixer.state_type(Capacity(1, 1), PREFILL)) for b in model.blocks]
        return model.logits(model(batch, states).hidden, PREFILL)

    load, rope = (
        transformers.AutoModelForCausalLM.from_pretrained,
        {"rope_type": "default", "rope_theta": 50.0},
    )
    theirs, rotary = load(tmp_path), load(tmp_path, rope_parameters=rope).model.rotary_emb
    turned = {"position_embeddings": rotary(torch.zeros(1), torch.arange(64)[None])}
    theirs.model.layers[1].register_forward_pre_hook(
        lambda _, args, named: (args, named | turned), with_kwargs=True
    )
    with torch.no_grad():
        want = theirs(torch.tensor(tokens)).logits[0].numpy()
    got = logits(Decoder(config, provider(checkpoint.read)))
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)
