"""The shipped recipes for large models: planned at full size, and served at a tiny one."""

import contextlib
import json
import math
import shutil

import gguf
import pytest

from benchmarks import random_gguf
from benchmarks.table.rows import ROWS
from jaxinfer import SamplingParams
from jaxinfer.checkpoints import Unavailable, configs_folder, shipped, shipped_model
from jaxinfer.errors import RequestError
from jaxinfer.recipes import find_recipe
from jaxinfer.service import Service, estimate_model
from jaxinfer.startup import planning
from jaxinfer.weights.layout import outline
from serve.grpc.client import Client
from serve.grpc.conversations import messages_to_proto
from tests.serve.harness import Server, choices
from tests.support.families import text_config

# Its family, its matrices' formats, its cache's, and the full-length streams that an H100 holds
# without a vision tower. One may cost the last of them.
DEPLOYMENTS = {
    "t-search-nvfp4": ("qwen3_5_moe", {"nvfp4", "bfloat16"}, "fp8", 15),
    "qwen3.8-27b-fp8": ("qwen3_5", {"fp8_block", "bfloat16"}, "bfloat16", 2),
    "qwen3.8-27b-fp8-dspark": ("qwen3_5", {"fp8_block", "bfloat16"}, "bfloat16", 1),
    "qwen3.8-27b-q4_k_m": ("qwen3_5", {"q4_k", "q6_k"}, "bfloat16", 2),
    "nemotron-3.5-bolt": ("bolt", {"iq2_xxs", "nvfp4", "q8_0", "bfloat16"}, "bfloat16", 11),
    "mistral-small-4-nvfp4": ("mistral4", {"nvfp4", "bfloat16"}, "bfloat16", 4),
    "qwen3-32b": ("qwen3_moe", {"bfloat16"}, "bfloat16", 1),
}
DRAFTERS = {
    "t-search-nvfp4": "mtp",
    "qwen3.8-27b-fp8": "mtp",
    "qwen3.8-27b-fp8-dspark": "dspark",
    "qwen3.8-27b-q4_k_m": "mtp",
    "nemotron-3.5-bolt": "lilicorr",
}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def refuse(*_, **__):
        raise Unavailable("the hub is out of reach")

    monkeypatch.setattr(planning, "open_checkpoint", refuse)


@pytest.mark.parametrize("recipe", DEPLOYMENTS)
def test_it_fits_an_h100_in_its_own_formats(recipe):
    _, formats, kv_dtype, streams = DEPLOYMENTS[recipe]
    report, options = estimate_model(recipe, {}, device="h100"), find_recipe(recipe).options
    assert report["fits"] and report["full_length_streams"] >= max(1, streams - 1)
    text_only = estimate_model(recipe, {"vision": False}, device="h100")
    assert text_only["full_length_streams"] >= streams
    assert (set(report["formats"]), report["kv_dtype"]) == (formats, kv_dtype)
    assert report["max_batch"] == options.get("max_batch", 64)
    assert report["max_context"] == options.get("max_context", 262_144)
    assert report["spec"] == DRAFTERS.get(recipe, "off")
    if recipe == "nemotron-3.5-bolt":
        assert report["weight_bytes"] < 26 * 2**30 and report["full_length_streams"] >= streams
        plain = estimate_model(recipe, {"spec": "off", "vision": False}, device="h100")
        assert plain["kv_tokens"] == 16 * 262_144 - 128


@pytest.mark.parametrize("recipe", ["t-search-nvfp4", "nemotron-3.5-bolt", "mistral-small-4-nvfp4"])
def test_it_fits_a_spark_whole_and_leaves_the_system_room(recipe):
    report, options = estimate_model(recipe, {}, device="spark"), find_recipe(recipe).options
    assert (report["fits"], report["kernels"]) == (True, "pallas")
    assert (report["max_context"], report["spec"]) == (
        options["max_context"],
        DRAFTERS.get(recipe, "off"),
    )
    # The pool, and the host's two copies of what is being loaded.
    assert report["total_bytes"] + 2 * report["loading_bytes"] < (119 - 10) * 2**30


@pytest.mark.parametrize("card", ["rtx3090", "rtx4090", "l4"])
def test_the_27b_in_four_bits_fits_24_gb(card):
    report = estimate_model("qwen3.8-27b-q4_k_m", {}, device=card)
    assert (report["fits"], report["kernels"]) == (True, "pallas")
    if card == "l4":  # It has 1.5 GiB less, so the tower leaves it a shorter context.
        report = estimate_model("qwen3.8-27b-q4_k_m", {"vision": False}, device=card)
    assert report["max_context"] > 32_768 and report["max_batch"] >= 4 and report["snapshots"] >= 2


def tiny_drafter(config, hidden):
    sizes = {"hidden_size": hidden, "vocab_size": 256, "intermediate_size": 128, "head_dim": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    own = config["dflash_config"] | {"mask_token_id": 1, "target_layer_ids": [0, 1]}
    own |= {key: 64 for key in ("lilicorr_hidden_size", "lilicorr_factor_dim") if key in own}
    rest = {"layer_types": config["layer_types"][:1], "num_target_layers": 0, "dflash_config": own}
    return config | sizes | rest


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(r, marks=pytest.mark.thorough) if r != "t-search-nvfp4" else r
        for r in DEPLOYMENTS
    ],
)
def test_at_a_tiny_size_it_compiles_serves_and_answers(recipe, tmp_path, monkeypatch):
    family, formats, kv_dtype, _ = DEPLOYMENTS[recipe]
    tiny = text_config(family, kernels=True)
    tiny["mtp_num_hidden_layers"] = int(DRAFTERS.get(recipe) == "mtp")
    if recipe == "qwen3-32b":
        tiny |= {"model_type": "qwen3", "architectures": None}
    if family == "mistral4":
        tiny["num_hidden_layers"] = 1
    if family == "bolt":
        tiny |= {key: tiny[key][:3] for key in ("block_configs", "layers_block_type")}
    configs = shutil.copytree(configs_folder(), tmp_path / "configs")
    for shape in (configs / "models").glob("*.json"):
        shape.write_text(json.dumps(tiny | {"vocab_size": 256}))
    for shape in (configs / "drafters").glob("*.json"):
        shape.write_text(
            json.dumps(tiny_drafter(json.loads(shape.read_text()), tiny["hidden_size"]))
        )
    monkeypatch.setattr(shipped, "configs_folder", lambda: configs)

    options = {"max_batch": 1, "max_context": 64, "k": 1 if recipe in DRAFTERS else None}
    report = estimate_model(recipe, options)
    assert (set(report["formats"]), report["kv_dtype"]) == (formats, kv_dtype)
    with (
        contextlib.closing(Service.open(recipe, options, random_weights=True)) as service,
        contextlib.closing(Server(service)) as server,
        Client(server.address) as client,
    ):
        params = SamplingParams(max_tokens=8, seed=1, logprobs=0)
        (reply,) = choices(client.generate([5, 6, 7], params))
        assert bool(service.stats()["drafted"]) == (recipe in DRAFTERS)
    assert len(reply["token_ids"]) == 8 and len(set(reply["token_ids"])) > 2
    assert all(-20 < entry.logprob < 0 for entry in reply["logprobs"])


@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if row.work == "one stream" and row.model.file],
    ids=lambda row: row.key,
)
def test_a_shape_has_the_size_of_the_file_that_llama_cpp_is_timed_on(row):
    model, total, (name, format) = shipped_model(row.model.name), 0, row.model.file
    matrices, shapes = outline(model.config).matrices, outline(model.config).shapes
    for matrix in matrices:
        if (kind := model.rule(matrix, shapes[matrix]).replace("bfloat", "bf")) != "float32":
            values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.upper()]]
            total += math.prod(shapes[matrix]) // values * size
    tensors = random_gguf.tensors(random_gguf.MODELS[name], format)
    assert total == sum(random_gguf.size(*t[1:]) for t in tensors if t[2].name != "F32")


def test_the_client_refuses_an_empty_image_by_name():
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url"}]
    with pytest.raises(RequestError, match=r"messages\[0\]\.content\[1\] holds no picture"):
        messages_to_proto([{"role": "user", "content": content}])
