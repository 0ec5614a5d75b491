"""AWQ, GPTQ and compressed-tensors files that cannot load are refused before their download."""

import json

import numpy as np
import pytest
from huggingface_hub import constants

from jaxinfer import LLM
from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.checkpoints.safetensors import act_order
from jaxinfer.conversion import convert
from jaxinfer.errors import CheckpointError
from tests.support.checkpoints import write_tiny
from tests.support.families import write_family
from tests.support.hub import REPO, serving_hub
from tests.support.int_checkpoints import Scheme, write_int

GPTQ, COMPRESSED = Scheme("gptq", act_order=True), Scheme("compressed", act_order=True)
WEIGHTS, KEYS = "model.safetensors", "layers.1.self_attn.k_proj"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("dense"), "qwen3")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("mixture"), "qwen3_moe", num_hidden_layers=2)


@pytest.fixture
def offer(hub, tmp_path):
    def offer(source, scheme, module=None, change=np.flip):
        """`change` is applied to the groups of the columns of `module`."""

        def changed(name, tensors):
            chosen = name == f"model.{module}.weight"
            return {k: change(x) if chosen and "g_idx" in k else x for k, x in tensors.items()}

        hub.offer(write_int(source, tmp_path / "model", scheme, changed))

    return offer


def tensors_served(hub):
    """Fails if a range is neither the file's header nor exactly one tensor."""
    data = hub.files[WEIGHTS]
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    places = {name: fields["data_offsets"] for name, fields in header.items()}
    names = {(start + first, end - first): name for name, (first, end) in places.items()}
    return [names[span] for span in hub.spans if span != (0, 1 << 16)]


def assert_no_weight_was_served(hub):
    assert WEIGHTS not in hub.fetched
    assert all(name.endswith("g_idx") for name in tensors_served(hub))


@pytest.mark.parametrize(
    ("scheme", "module", "change", "reason"),
    [
        (GPTQ, KEYS, np.flip, "another act-order"),
        (COMPRESSED, "layers.1.mlp.up_proj", np.flip, "another act-order"),
        (GPTQ, "layers.0.self_attn.o_proj", np.zeros_like, "in groups of 32"),
    ],
)
def test_a_bad_order_is_refused_before_the_download(
    hub, offer, dense, tmp_path, scheme, module, change, reason
):
    offer(dense, scheme, module, change)
    for start in (LLM, lambda model: convert(model, tmp_path / "out", {})):
        with pytest.raises(CheckpointError, match=rf"{module}\..* {reason}"):
            start(REPO)
    assert_no_weight_was_served(hub)


def test_few_orders_are_fetched_and_each_layers_first_expert_is_among_them(
    hub, offer, mixture, monkeypatch
):
    monkeypatch.setattr(act_order, "_MOST_FETCHED", 13)  # A layer's attention has 4, an expert 2.
    offer(mixture, GPTQ, "layers.1.mlp.experts.0.up_proj")
    with pytest.raises(CheckpointError, match=r"experts\.0\.up_proj.* another act-order"):
        open_checkpoint(REPO)
    assert_no_weight_was_served(hub)
    assert len(tensors_served(hub)) == 12


def test_good_orders_are_fetched_once_and_not_for_a_plan(hub, offer, dense, monkeypatch, caplog):
    offer(dense, GPTQ)
    open_checkpoint(REPO, weights=False)
    assert not tensors_served(hub)
    online = open_checkpoint(REPO)
    assert online.config.reordered and len(tensors_served(hub)) == 12
    assert open_checkpoint(REPO) == online and len(tensors_served(hub)) == 12
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(REPO) == online and "act-order" not in caplog.text


@pytest.mark.parametrize("ranges", ["ignored", "refused", "unsized"])
def test_without_ranges_a_warning_says_that_the_check_waits(hub, offer, dense, caplog, ranges):
    offer(dense, GPTQ, KEYS)
    hub.ranges = ranges
    checkpoint = open_checkpoint(REPO)
    assert "act-order is checked after the download" in caplog.text
    with pytest.raises(CheckpointError, match="another act-order"):
        checkpoint.read(f"model.{KEYS}.input_order")


def test_convert_refuses_a_misshapen_tensor_before_the_download(hub, offer, dense, tmp_path):
    offer(dense, Scheme("awq", symmetric=False))
    config = json.loads(hub.files["config.json"])
    hub.files["config.json"] = json.dumps(config | {"intermediate_size": 64}).encode()
    with pytest.raises(CheckpointError, match=r"qweight' has shape .* but config\.json implies"):
        convert(REPO, tmp_path / "out", {})
    assert_no_weight_was_served(hub)
