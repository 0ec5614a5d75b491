"""FP8 activations in prefill: which checkpoints get them, and that they are the declared ones."""

import functools
import json
import re

import numpy as np
import pytest

from jaxinfer import LLM
from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.conversion import convert
from jaxinfer.errors import OptionError
from jaxinfer.options import Options
from jaxinfer.planning.plan import estimate_runtime
from jaxinfer.service import plan_model
from tests.support.families import oracle, write_family
from tests.support.family_layouts import quantised, read_folder, write_folder
from tests.support.packed import fewer_programs
from tests.support.quantised_checkpoints import LAYOUTS, VOCAB, fp8, write_quantised
from tests.support.quantised_oracles import quantise_inputs

PROMPT = np.random.default_rng(0).integers(0, VOCAB, 24).tolist()


def declaring(folder, layout, **changes):
    written = write_quantised(folder, layout)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return written


def compressed_inputs(**inputs):
    (group,) = json.loads(json.dumps(LAYOUTS["fp8_compressed"].config["config_groups"])).values()
    return {"config_groups": {"group_0": group | {"input_activations": inputs}}}


DYNAMIC = {"activation_scheme": "dynamic"}
BY_TOKEN = compressed_inputs(num_bits=8, type="float", strategy="token", dynamic=True)


@pytest.mark.parametrize(
    ("layout", "changes", "scheme"),
    [
        ("fp8_block", DYNAMIC, "block"),
        ("fp8_block", {}, None),
        ("fp8_odd_block", DYNAMIC, None),
        ("fp8_mistral", {}, "token"),
        ("fp8_compressed", BY_TOKEN, "token"),
        ("fp8_compressed", compressed_inputs(num_bits=8, type="int"), None),
        ("fp8_compressed", {}, None),
        ("nvfp4_compressed", {}, None),
    ],
)
def test_the_scheme_is_read_from_the_config(tmp_path, layout, changes, scheme):
    folder = declaring(tmp_path, layout, **changes).folder
    assert open_checkpoint(str(folder)).fp8_activations == scheme


def test_a_converted_checkpoint_keeps_it(tmp_path):
    convert(str(declaring(tmp_path / "model", "fp8_block", **DYNAMIC).folder), tmp_path / "out", {})
    assert open_checkpoint(str(tmp_path / "out")).fp8_activations == "block"


def planned(model, card, **options):
    asked = plan_model("Qwen3-0.6B", {}, random_weights=True).asked
    checkpoint = open_checkpoint(model, weights=False)
    asked = asked._replace(config=checkpoint.config, checkpoint=checkpoint, vocab_size=None)
    return estimate_runtime(asked, Options(max_context=64, **options), card)


def test_by_default_only_hopper_uses_it_and_start_up_says_so(tmp_path):
    model = str(declaring(tmp_path, "fp8_block", **DYNAMIC).folder)
    on, other = planned(model, "h100"), planned(model, "rtx4090")
    assert on["activations"] == "fp8" and any("FP8 activations" in line for line in on["notes"])
    assert other["activations"] == "bfloat16" and any("Hopper" in n for n in other["notes"])
    for options in ({"activations": "dtype"}, {"quant": "q4_0"}, {"kernels": "portable"}):
        assert planned(model, "h100", **options)["activations"] == "bfloat16"
    with pytest.raises(OptionError, match="only on Hopper"):
        planned(model, "rtx4090", activations="fp8")


@pytest.mark.parametrize(
    ("layout", "reason"), [("fp8_block", "does not declare"), ("nvfp4_compressed", "no layer")]
)
def test_asking_for_it_without_the_weights_is_refused(tmp_path, layout, reason):
    with pytest.raises(OptionError, match=reason):
        planned(str(write_quantised(tmp_path, layout).folder), "h100", activations="fp8")


def test_shards_that_cut_a_block_of_scales_keep_their_activations(tmp_path):
    found = planned(str(declaring(tmp_path, "fp8_block", **DYNAMIC).folder), "h100", mesh="tp=4")
    assert found["activations"] == "bfloat16" and any("cut inside" in n for n in found["notes"])


def fp8_moe(tmp_path, pattern):
    """A folder whose matching matrices are FP8 in blocks, and one with their values."""
    source = write_family(tmp_path / "source", "qwen3_moe", kernels=True, moe_intermediate_size=128)
    config, tensors = read_folder(source)
    write = functools.partial(fp8, scale="weight_scale_inv", block=(128, 128))
    stored, exact = quantised(tensors, lambda name: write if re.search(pattern, name) else None)
    declared = {"quantization_config": LAYOUTS["fp8_block"].config | DYNAMIC}
    folder = write_folder(tmp_path / "model", config | declared, stored)
    return folder, write_folder(tmp_path / "plain", config, exact)


def test_experts_that_a_mesh_cuts_inside_a_block_alone_keep_their_activations(tmp_path):
    model = str(fp8_moe(tmp_path, r"experts\.|[qkv]_proj")[0])
    for mesh, is_cut in (("tp=2", True), ("ep=2", False)):
        found = planned(model, "h100", mesh=mesh)
        assert found["activations"] == "fp8"
        assert any("except for experts" in note for note in found["notes"]) == is_cut


@pytest.mark.usefixtures("no_early_compiles")
@pytest.mark.parametrize(
    ("layout", "changes", "preset"),
    [("fp8_block", DYNAMIC, "FP8_BLOCK"), ("fp8_compressed", BY_TOKEN, "FP8_DYNAMIC")],
)
def test_logits_are_those_of_compressed_tensors(tmp_path, layout, changes, preset, monkeypatch):
    import torch
    import transformers

    written = declaring(tmp_path / "model", layout, **changes)
    plain = written.write_dequantised(tmp_path / "plain")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    with torch.no_grad():
        unrounded = model(torch.tensor([PROMPT])).logits[0].numpy()
        want = quantise_inputs(model, preset)(torch.tensor([PROMPT])).logits[0].numpy()
    fewer_programs(monkeypatch, prefill=(1,))
    options = {"dtype": "float32", "kv_dtype": "float32", "max_batch": 1, "max_context": 64}
    with LLM(written.folder, activations="fp8", **options) as llm:
        got = llm.logits(PROMPT)
    # A value that lies between two codes may round either way, so a few rows differ by more.
    assert np.median(np.abs(got - want)) < 1e-4 < np.median(np.abs(unrounded - want)) / 10


@pytest.mark.usefixtures("no_early_compiles")
def test_experts_round_their_inputs_as_compressed_tensors_does(tmp_path, monkeypatch):
    """Only they are FP8, so nothing else can bring the logits near."""
    import torch

    folder, plain = fp8_moe(tmp_path, r"experts\.")
    model = oracle(plain, experts_implementation="eager")
    prompt = [token % model.config.vocab_size for token in PROMPT]
    with torch.no_grad():
        unrounded = model(torch.tensor([prompt])).logits[0].numpy()
        quantise_inputs(model, "FP8_BLOCK", dense=False)
        want = model(torch.tensor([prompt])).logits[0].numpy()
    fewer_programs(monkeypatch, prefill=(1,))
    options = {"dtype": "float32", "kv_dtype": "float32", "max_batch": 1, "max_context": 64}
    with LLM(folder, activations="fp8", **options) as llm:
        got = llm.logits(prompt)
    assert np.median(np.abs(got - want)) < 1e-4 < np.median(np.abs(unrounded - want)) / 10
