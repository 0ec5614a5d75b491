"""A drafter that proposes what a test tells it to. It takes the place of n-gram lookup."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer import speculation
from jaxinfer.models.drafter_config import NgramConfig
from jaxinfer.speculation.drafter import Drafts
from jaxinfer.speculation.ngram import Lookup
from jaxinfer.startup import drafters


class _Scripted(Lookup):
    """Its pool is read as one flat table, by slot and position."""

    def observe(self, batch, seen, states):
        return states

    def propose(self, anchors, k, choose, states):
        places = (anchors.slots * self.longest + anchors.starts)[:, None] + 1 + jnp.arange(k)
        return Drafts(states[0].reshape(-1).at[places].get(mode="clip")), states


def install(monkeypatch, context):
    """The setting also keeps its programs apart from lookup's in the compile cache."""
    monkeypatch.setattr(speculation, "Lookup", _Scripted)
    monkeypatch.setattr(drafters, "NgramConfig", functools.partial(NgramConfig, longest=context))


def attach(runner):
    """Returns a dict in which to put, for each prompt, the reply that is to be drafted."""
    scripts, start, context = {}, runner.start, runner.limits.context

    def start_with_script(slot, sampling, prompt, generated):
        *layers, pool = runner._state.layers
        table, text = np.array(pool), [*prompt, *scripts[tuple(prompt)]][:context]
        table.reshape(-1)[slot * context :][: len(text)] = text
        pool = jax.device_put(table, pool.sharding)
        runner._state = runner._state._replace(layers=(*layers, pool))
        start(slot, sampling, prompt, generated)

    runner.start = start_with_script
    return scripts


def spoilt(reply, accepted, vocab_size):
    """`reply`, but wrong wherever a round is to end for these many drafts to be accepted."""
    script = list(reply)
    for end in np.cumsum([count + 1 for count in accepted]):
        if end <= len(script):
            script[end - 1] = (script[end - 1] + 1) % vocab_size
    return script
