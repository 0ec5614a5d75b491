"""Each real drafter through the whole engine."""

import contextlib
import json
import logging
import re

import jax
import numpy as np
import pytest

from compile_cache import CompileCache
from jaxinfer import LLM, OptionError
from jaxinfer.engine.runner import PrefillRow, Sampling
from jaxinfer.runtime import DeviceRunner
from jaxinfer.service import Service, estimate_model, plan_model
from jaxinfer.weights import layout as weights
from tests.support.block_drafters import write_block_drafter
from tests.support.checkpoints import write_tiny
from tests.support.families import VOCAB, text_config, write_family
from tests.support.kernels import ON_GPU, f64, thorough, under_cuda_jax
from tests.support.packed import fewer_programs
from tests.support.serving import answers, ask, cold, forcing, ids, new_engine

pytestmark = pytest.mark.slow

OPTIONS = {"max_batch": 1, "max_context": 256, "kv_cache_bytes": "64MiB" if ON_GPU else "8MiB"}


@pytest.fixture(autouse=True)
def _fewer_programs(monkeypatch):
    fewer_programs(monkeypatch, prefill=(1,))


def serving(model, sweep=False, **options):
    return contextlib.closing(Service.open(model, OPTIONS | options, progress=False, sweep=sweep))


def family(folder, name, **options):
    return write_family(folder, name, dtype="bfloat16", kernels=ON_GPU, **options)


def block_drafter(folder, kind, target="qwen3_5", **changes):
    hidden = text_config(target, kernels=ON_GPU)["hidden_size"]
    settings = {"vocab": VOCAB, "hidden": hidden, "taps": (0, 1), "head_dim": 64} | changes
    return write_block_drafter(folder, kind, dtype="bfloat16", **settings)


def requests_of(service):
    """The second has a cached prefix, and ends at the context limit."""
    penalties = {"temperature": 2.0, "presence_penalty": 1.5, "min_p": 0.05}
    return [
        ask(service, 0, 40, settings=penalties, token_ids=ids(110, 0)),
        ask(service, 2, 40, token_ids=ids(230, 0)),
        ask(service, 1, 20, token_ids=[7]),
    ]


def check_state_is_updated_in_place(runner):
    """No step copies an array that has an entry for each page or slot."""
    leaves = jax.tree.leaves(runner.plan.catalog.state.layers)
    shapes = {",".join(map(str, leaf.shape)) for leaf in leaves}
    for name in runner.plan.catalog.serving:
        if name.startswith("decode batch=1"):
            copied = re.findall(r"\[([\d,]*)\]\S* copy\(", runner._run[name].as_text())
            assert copied and not shapes & set(copied), name


@pytest.mark.optimised
@pytest.mark.quick_unless_thorough
@pytest.mark.parametrize("name", ["qwen3", pytest.param("qwen3_5", marks=pytest.mark.thorough)])
def test_a_model_that_drafts_for_itself_is_always_accepted(name, tmp_path):
    folder = write_tiny(tmp_path, name, head_dim=64) if name == "qwen3" else family(tmp_path, name)
    with serving(folder, draft=folder, k=3) as service:
        assert service.info()["spec"] == "draft"
        replies = answers(service, requests_of(service))
        assert len({token for tokens, _ in replies for token in tokens}) > 40
        stats = service.stats()
        assert stats["accepted"] == stats["drafted"] == 30 + 19 + 15
        assert answers(service, forcing(service, requests_of(service), replies)) == replies
        check_state_is_updated_in_place(service.runner)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "kind"),
    # A usual run has an MTP head in test_pictures.py, and across two processes.
    [thorough("qwen3_5", "mtp"), under_cuda_jax("nemotron_h", "lilicorr")],
)
def test_a_drafter_that_reads_the_target_changes_nothing(name, kind, tmp_path, monkeypatch):
    folder = family(tmp_path / "target", name, mtp=kind == "mtp")
    draft = {} if kind == "mtp" else {"draft": block_drafter(tmp_path / "draft", kind, name)}
    with serving(folder, spec="off") as plain:
        want = cold(plain, requests_of(plain))
    fewer_programs(monkeypatch, 2**30 if kind == "mtp" else 0, (1,))  # A GPU's bursts, once.
    with serving(folder, k=3, **draft) as service, new_engine(service):
        assert service.info()["spec"] == kind
        assert answers(service, requests_of(service)) == want
        stats = service.stats()
        # Random drafters agree only through the target's noise, and LiLiCorr's 8 candidates rarely.
        assert stats["accepted" if kind == "mtp" else "drafted"] and stats["cached_tokens"] == 64
        assert answers(service, forcing(service, requests_of(service), want)) == want
        check_state_is_updated_in_place(service.runner)


def test_auto_finds_the_head_and_times_nothing_before_it_serves(tmp_path, monkeypatch, caplog):
    folder, cache = family(tmp_path / "model", "nemotron_h", mtp=True), tmp_path / "cache"
    step, steps = DeviceRunner._step, []
    monkeypatch.setattr(DeviceRunner, "_step", lambda *args: steps.append(args[1]) or step(*args))
    with caplog.at_level(logging.INFO), serving(folder, cache_dir=cache) as service:
        assert "drafting by mtp" in caplog.text and "k from 0, 1, 3" in caplog.text
        assert service.runner.limits.drafting.shapes == ((1, 0), (1, 1), (1, 3))
        assert not steps
        answers(service, requests_of(service))
        catalog = service.runner.plan.catalog
        assert next(name for name in steps if "decode" in name) == catalog.decode_name(1)
        assert service.stats()["rounds"]
    assert {entry.header.name for entry in CompileCache(cache).entries()} <= catalog.all.keys()


def test_a_head_drafts_with_a_coarse_copy_of_a_wide_output_matrix():
    def held(model):
        planned = estimate_model(model, {}, device="h100", random_weights=True)
        plain = estimate_model(model, {"spec": "off"}, device="h100", random_weights=True)
        assert (planned["spec"], planned["formats"]) == ("mtp", plain["formats"])
        assert planned["weight_bytes"] - planned["drafter_bytes"] == plain["weight_bytes"]
        return planned["drafter_bytes"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_WIDE", ())
        without = held("T-Search-NVFP4"), held("Qwen3.8-27B:Q4_K_M")
    assert held("T-Search-NVFP4") - without[0] == 248_320 * 2048 * 4.5 / 8
    assert held("Qwen3.8-27B:Q4_K_M") == without[1]


def test_a_head_that_was_not_asked_for_never_costs_context():
    def plan(**options):
        options["vision"] = False
        return estimate_model("Qwen3.8-27B:Q4_K_M", options, device="24GiB", random_weights=True)

    auto, off, asked = plan(), plan(spec="off"), plan(spec="mtp")
    assert (auto["spec"], asked["spec"]) == ("off", "mtp")
    assert asked["max_context"] < auto["max_context"] == off["max_context"]
    assert "not drafting" in auto["notes"][-1]
    assert plan(max_context=8192)["spec"] == "mtp"
    assert {"spec": "off"} in plan(spec="mtp", max_context=off["max_context"])["remedies"]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"vocab": VOCAB + 1}, {}, "vocab_size is 332, and the target's is 331"),
        ({"hidden": 32}, {}, "hidden_size is 32"),
        ({"taps": (0, 40)}, {}, r"target_layer_ids are \[0, 40\]"),
        ({"target_layers": 61}, {}, "num_target_layers is 61"),
        ({}, {"spec": "dspark"}, "is for spec='dflash', not 'dspark'"),
        ({"head_dim": 24}, {"kv_dtype": "q8k_tq3v"}, "cannot serve the drafter"),
    ],
)
def test_a_block_drafter_that_does_not_fit_is_refused(changes, options, message, tmp_path):
    target = write_family(tmp_path / "target", "qwen3_5", head_dim=64)
    with pytest.raises(OptionError, match=message):
        LLM(target, draft=block_drafter(tmp_path / "draft", "dflash", **changes), **options)


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    target = write_family(tmp_path / "target", "qwen3_moe")
    padded = write_family(tmp_path / "padded", "qwen3_moe", vocab_size=VOCAB + 53)
    assert plan_model(target, {"draft": padded}).plan.limits.drafting.name == "draft"
    with pytest.raises(OptionError, match="vocab_size is 300, and the target's is 331"):
        LLM(target, draft=write_family(tmp_path / "small", "qwen3_moe", vocab_size=300))
    file = padded / "tokenizer.json"
    values = json.loads(file.read_text())
    vocab = values["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(values))
    with pytest.raises(OptionError, match="vocabulary differs from the target's, first at token"):
        LLM(target, draft=padded)


@pytest.mark.parametrize("options", [{"spec": "mtp"}, {"k": 2}])
def test_asking_to_draft_without_a_drafter_is_refused(options, tmp_path):
    with pytest.raises(OptionError, match="has no multi-token prediction head"):
        LLM(write_family(tmp_path, "qwen3_5"), **options)


@pytest.mark.parametrize("kind", ["mtp", thorough("ngram"), thorough("lilicorr")])
def test_a_drafter_learns_the_same_from_a_burst_as_from_single_steps(kind, tmp_path, monkeypatch):
    fewer_programs(monkeypatch, 2**30, (1,))
    folder = family(tmp_path / "target", "qwen3_5", mtp=kind == "mtp")
    draft = {"draft": block_drafter(tmp_path / "draft", kind)} if kind == "lilicorr" else {}
    with serving(folder, spec=kind, **draft) as service:
        runner, prompt = service.runner, ids(62, 0)  # The burst crosses into the second page.
        own = slice(runner.plan.catalog.weights.config.layers, None)

        def learnt(pages, *launches):
            runner.set_pages(0, 0, pages)
            runner.prefill([PrefillRow(0, 0, prompt[:-1])])
            runner.start(0, Sampling(temperature=1.0, seed=1), prompt, ())
            tokens = [token.id for launch in launches for token in launch().result()[0]]
            leaves = [f64(leaf) for leaf in jax.tree.leaves(runner._state.layers[own])]
            if kind == "ngram":
                return tokens, [leaves[0][pages]]
            *pools, tails = leaves  # A run keeps no tail for the page that it leaves.
            return tokens, [*(pool[pages] for pool in pools), tails[pages[1:]]]

        tokens, singly = learnt([0, 1], *[lambda: runner.decode([0])] * 4)
        same_tokens, together = learnt([2, 3], lambda: runner.burst(0))
    assert same_tokens == tokens and len(set(tokens)) > 1
    for one, other in zip(singly, together, strict=True):
        assert one[-1].any()
        np.testing.assert_array_equal(one, other)
