"""Packed weights and caches on a mesh, against one device. Ranks' edges fall inside blocks."""

import numpy as np
import pytest

from compile_cache.key import derive_key
from jaxinfer.conversion import convert
from jaxinfer.layers.shapes import DeltaShape
from jaxinfer.startup import planning
from tests.support.families import write_family
from tests.support.gguf_files import PACKED, write_gguf
from tests.support.int_checkpoints import Scheme, write_int
from tests.support.meshes import OPTIONS, serving
from tests.support.packed import fewer_programs, stay_packed
from tests.support.quantised_checkpoints import write_quantised
from tests.support.serving import ids

pytestmark = pytest.mark.devices
THOROUGH = pytest.mark.thorough


@pytest.fixture
def check(monkeypatch, no_early_compiles):
    fewer_programs(monkeypatch, prefill=(1,))

    def check(model, mesh, packed=True, tolerance=1e-4, **options):
        def logits(mesh):
            with serving(model, mesh, dtype="float32", **options) as service:
                return service.logits([token % 256 for token in ids(70, 0)])

        if packed:
            stay_packed(monkeypatch)
        np.testing.assert_allclose(logits(mesh), logits(None), atol=tolerance, rtol=0)

    return check


@pytest.mark.parametrize(
    "types",
    [
        ("Q4_K",),
        pytest.param((*PACKED[:10], "IQ1_S", "F16"), marks=THOROUGH),
        pytest.param(PACKED[10:], marks=THOROUGH),
    ],
    ids=len,
)
def test_gguf(types, check, tmp_path):
    check(write_gguf(tmp_path / "model.gguf", types=types), "tp=4")


@pytest.mark.parametrize(
    ("name", "scheme", "mesh"),
    [
        ("qwen3_moe", Scheme("gptq", symmetric=False, act_order=True), "ep=2,tp=2"),
        pytest.param("qwen3_moe", Scheme("awq", symmetric=False), "tp=4", marks=THOROUGH),
        pytest.param("qwen3_5", Scheme("compressed", 8, act_order=True), "tp=4", marks=THOROUGH),
        pytest.param("qwen3_moe", Scheme("compressed", 8, 64, False), "tp=4", marks=THOROUGH),
        pytest.param("nemotron_h", Scheme("gptq", act_order=True), "tp=3", marks=THOROUGH),
    ],
    ids=str,
)
def test_integers(name, scheme, mesh, check, tmp_path):
    layers = {"num_hidden_layers": 1} if name == "qwen3_moe" else {}
    source = write_family(tmp_path / "source", name, **layers)
    check(write_int(source, tmp_path / "model", scheme), mesh, packed=mesh != "ep=2,tp=2")


@THOROUGH
@pytest.mark.parametrize("layout", ["mixed", "fp8_block", "nvfp4_modelopt", "fp8_odd_block"])
def test_safetensors(layout, check, tmp_path):
    check(write_quantised(tmp_path, layout).folder, "tp=8")


@pytest.mark.parametrize(
    "quant", ["fp8", *(pytest.param(q, marks=THOROUGH) for q in ("nvfp4", "q4_0", "q8_0", "bfp4"))]
)
def test_quantising_at_load_gives_one_devices_numbers(quant, check, tmp_path):
    """The scales of fp8 span a row, and those of nvfp4 a matrix."""
    check(write_family(tmp_path, "qwen3_moe"), "ep=2,tp=2", packed=quant != "fp8", quant=quant)


@THOROUGH
def test_a_converted_checkpoint(check, tmp_path):
    convert(write_family(tmp_path / "source", "nemotron_h"), tmp_path / "out", {"quant": "bfp8"})
    check(tmp_path / "out", "tp=2")


@THOROUGH
@pytest.mark.parametrize("kv_dtype", ["fp8", "bfp8", "q8k_tq3v"])
def test_a_packed_cache(kv_dtype, check, tmp_path):
    """With one layer, no earlier sum can move a key across a rounding boundary."""
    folder = write_family(tmp_path, "qwen3_moe", head_dim=64, num_hidden_layers=1)
    check(folder, "tp=4", kv_dtype=kv_dtype)


@THOROUGH
def test_the_order_of_heads_in_gguf_hybrids(check, tmp_path, monkeypatch):
    def tiled(asked, *others, plan=planning._plan):
        config = asked.config.replace_mixers(DeltaShape, tiled_heads=True)
        return plan(asked._replace(config=config), *others)

    monkeypatch.setattr(planning, "_plan", tiled)
    folder = write_family(tmp_path, "qwen3_5", linear_num_key_heads=3, linear_num_value_heads=9)
    for mesh in ("tp=2", "tp=8"):
        check(folder, mesh, quant="q8_0")


def test_encodings_that_widen_a_rank_differently_share_no_program(tmp_path, monkeypatch):
    """A rank's 96 columns are 128 in blocks of 64. Padded, both have arrays of one shape."""
    stay_packed(monkeypatch)
    options = OPTIONS | {"mesh": "tp=6", "quant": "q4_0"}
    files = [write_gguf(tmp_path / f"{kind}.gguf", types=[kind]) for kind in ("NVFP4", "Q8_0")]
    a, b = (planning.plan_model(file, options).plan.catalog for file in files)
    assert a.weights.leaves == b.weights.leaves
    assert derive_key(a.serving["score"]) != derive_key(b.serving["score"])
