"""The decoder takes rows that no token has, and positions that are not places in the cache."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.layers.batch import Batch, Capacity
from jaxinfer.models.decoder import Decoder
from tests.support.checkpoints import write_tiny
from tests.support.drafting import PREFILL, provider


def test_spliced_rows_and_rotary_offsets_give_transformers_logits(tmp_path):
    checkpoint = open_checkpoint(str(write_tiny(tmp_path, "qwen3")))
    model, random = Decoder(checkpoint.config, provider(checkpoint.read)), np.random.default_rng(0)
    tokens = random.integers(3, 331, (1, 64))
    rows = random.normal(0, 0.1, (20, checkpoint.config.hidden_size)).astype(np.float32)
    # As with a picture, tokens 10 to 29 share a position, and the text goes on from there.
    positions = np.r_[0:10, [10] * 20, 11:45][None]

    @jax.jit
    def logits(model, offsets):
        zero = jnp.zeros(1, int)
        batch = Batch(tokens, zero, zero, zero[None], PREFILL, zero + 64, rotary_offsets=offsets)
        states = [jnp.zeros_like(b.mixer.state_type(Capacity(1, 1), PREFILL)) for b in model.blocks]
        x = model.embed(batch).at[10:30].set(rows)
        return model.logits(model.transform(x, batch, states).hidden, PREFILL)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        x = theirs.get_input_embeddings()(torch.tensor(tokens))
        x[0, 10:30] = torch.tensor(rows)
        asked = {"position_ids": torch.tensor(positions), "attention_mask": torch.ones(1, 64)}
        want = theirs(inputs_embeds=x, **asked).logits[0].numpy()
    np.testing.assert_allclose(logits(model, positions - np.arange(64)), want, atol=1e-4, rtol=0)
    assert np.abs(logits(model, None) - want).max() > 0.01
