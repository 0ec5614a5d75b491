"""A checkpoint's multi-token prediction head: one more layer, with its own KV cache.

Its input at position p combines token p with the target's hidden state at p - 1. Position 0 has no
such input, so attention masks it out.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as ops
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import AddNorm
from jaxinfer.layers.spec import Provider
from jaxinfer.models.decoder import Block, Stream, place, table
from jaxinfer.models.drafter_config import MtpConfig
from jaxinfer.speculation.drafter import Choose, Drafts, Seen, StatefulLayer, States, Tables
from jaxinfer.speculation.tails import PageVectors, keep_tails, tails_before


class MtpHead:
    taps = ()

    def __init__(self, config: MtpConfig, provide: Provider, tables: Tables) -> None:
        def norm(name: str) -> AddNorm:
            return AddNorm(provide, name, body.hidden_size, body.norm_eps)

        self.body = body = config.body
        self.embedding, self.head = tables.embedding, tables.head
        if config.own_embedding:
            self.embedding = table(provide, "model.embed_tokens", body, tables.split)
        self.embedding_norm, self.hidden_norm = norm("embedding_norm"), norm("hidden_norm")
        self.join = Linear(provide, {"fc": body.hidden_size}, 2 * body.hidden_size)
        self.blocks = [
            Block(
                provide, f"model.layers.{i}", shape, body, ops.AttentionMask(first=1), tables.split
            )
            for i, shape in enumerate(body.blocks)
        ]
        self.norm = norm("model.norm")
        if config.own_head:
            self.head = table(provide, "lm_head", body, tables.split)

    @property
    def stateful_layers(self) -> tuple[StatefulLayer, StatefulLayer]:
        attention: Any = self.blocks[0].mixer
        return attention, PageVectors(self.body.hidden_size)

    def observe(self, batch: Batch, seen: Seen, states: States) -> States:
        """Keys and values follow from the inputs alone, so the rest of the layer does not run."""
        (pool, tails), (runs, width) = states, batch.tokens.shape
        assert batch.lengths is not None
        if batch.compute.prefill:  # The page before a run may be another run of this batch.
            tails = keep_tails(tails, batch, seen.hidden)
        own = seen.hidden[: runs * width].reshape(runs, width, -1)[:, :-1].astype(jnp.float32)
        earlier = jnp.concatenate([tails_before(tails, batch)[:, None], own], axis=1)
        stream = self._inputs(batch, earlier.reshape(runs * width, -1))
        if not batch.compute.prefill:
            # This makes the write wait for the read above. Otherwise XLA copies every page's tail.
            sound = ~jnp.isnan(ops.total(stream[1])[: runs * width : width, 0])
            ordered = dataclasses.replace(batch, lengths=sound * batch.lengths)
            tails = keep_tails(tails, ordered, seen.hidden)
        return self.blocks[0].remember(stream, pool, batch, place(batch, self.body)), tails

    def propose(
        self, anchors: Batch, k: int, choose: Choose, states: States
    ) -> tuple[Drafts, States]:
        (pool, tails), runs = states, len(anchors.tokens)

        def step(index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            tokens, earlier, drafts, pool = carry
            batch = dataclasses.replace(anchors, tokens=tokens, starts=anchors.starts + index)
            stream, placement = self._inputs(batch, earlier), place(batch, self.body)
            stream, pool = self.blocks[0](stream, pool, batch, placement)
            for block in self.blocks[1:]:
                stream, _ = block(stream, (), batch, placement)
            residual, update = stream
            hidden = self.norm(residual, update, batch.compute)[1]
            draft = choose(ops.total(self.head(hidden, batch.compute))[:runs], drafts, index)
            drafts = drafts.at[:, index].set(draft)
            return draft[:, None], hidden[:runs].astype(jnp.float32), drafts, pool

        start = (anchors.tokens, tails_before(tails, anchors), jnp.zeros((runs, k), jnp.int32))
        *_, drafts, pool = lax.fori_loop(0, k, step, (*start, pool))
        return Drafts(drafts), (pool, tails)

    def _inputs(self, batch: Batch, earlier: jax.Array) -> Stream:
        """`earlier` is float32 [B * W, hidden]: the output at the position before each token."""
        embedded, compute = self.embedding.lookup(batch.as_rows(batch.tokens)), batch.compute
        embedded = batch.splice.into(embedded) if batch.splice else embedded
        earlier = jnp.pad(earlier, ((0, len(embedded) - len(earlier)), (0, 0)))
        halves = (
            self.embedding_norm.alone(embedded, compute),
            self.hidden_norm.alone(earlier, compute),
        )
        return jnp.zeros_like(embedded), self.join(jnp.concatenate(halves, axis=1), compute)
