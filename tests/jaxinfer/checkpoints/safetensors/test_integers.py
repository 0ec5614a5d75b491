"""AWQ, GPTQ and compressed-tensors' INT weights, as the reader presents them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.errors import CheckpointError
from jaxinfer.planning.stored import stored_model
from tests.support.checkpoints import write_tiny
from tests.support.int_checkpoints import MATRICES, Scheme, write_int
from tests.support.int_oracles import CASES

AWQ, GPTQ, COMPRESSED = Scheme("awq", symmetric=False), Scheme("gptq"), Scheme("compressed")
ORDERED = Scheme("gptq", act_order=True)
LAYER = "model.layers.0."
KEYS, OUT = f"{LAYER}self_attn.k_proj.weight", f"{LAYER}self_attn.o_proj.weight"
PACKERS = os.environ.get("JAXINFER_TEST_PACKERS")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    folder = tmp_path_factory.mktemp("source")
    return write_tiny(folder, "qwen3", tokenizer=False, num_hidden_layers=1, **sizes)


@pytest.fixture
def written(source, tmp_path):
    def written(scheme, config=None, only=KEYS, **changes):
        """A change is a function of the stored array, an array, or None to remove it."""

        def change(name, module):
            for leaf, new in changes.items() if name == only else ():
                module[leaf] = new(module[leaf]) if callable(new) else new
            return {leaf: array for leaf, array in module.items() if array is not None}

        return str(write_int(source, tmp_path / "model", scheme, change, config))

    return written


def refused(*parts):
    return pytest.raises(CheckpointError, match=".*".join(re.escape(part) for part in parts))


def decoded(tensor, *window):
    """From the arrays that the device gets: by the gguf package, or as the docs describe q8_z."""
    (array,) = tensor.read_window(*(window or tensor.whole))
    if not tensor.packed_as:
        return array
    if tensor.packed_as == "q8_z":
        blocks = array.view([("scale", "<f2", 1), ("zero", "u1", 1), ("codes", "u1", 32)])
        steps = blocks["codes"].astype(np.float32) - blocks["zero"]
        return (steps * blocks["scale"]).reshape(len(array), -1)
    return gguf.dequantize(array, gguf.GGMLQuantizationType[tensor.packed_as.upper()])


def assert_holds(checkpoint, want, encoding):
    """Of the matrices in `want`, whose rows and columns act-order may have moved."""
    stored_model(checkpoint.config, None, checkpoint)
    assert len(want) == 7 and {checkpoint.encoding(name) for name in want} == {encoding}
    inner = checkpoint.tensors[f"{LAYER}mlp.down_proj.weight"]
    inner = inner.column_order() if checkpoint.config.reordered else slice(None)
    for name, values in want.items():
        if name in checkpoint.config.reordered:
            values = values[:, checkpoint.read(name.replace("weight", "input_order")).astype(int)]
        if ".mlp." in name:
            values = values[:, inner] if "down" in name else values[inner]
        tensor, window = checkpoint.tensors[name], (slice(3, 45), slice(32, 96))
        np.testing.assert_array_equal(decoded(tensor), values)
        np.testing.assert_array_equal(tensor.read(), values)
        np.testing.assert_array_equal(decoded(tensor, *window), values[window])
        np.testing.assert_array_equal(
            tensor.values_in(slice(9, 10), slice(5, 43)), values[9:10, 5:43]
        )


def encoding_of(scheme):
    encodings = {(4, True): "q4_0", (4, False): "q4_1", (8, True): "q8_0", (8, False): "q8_z"}
    return "float32" if scheme.group == 16 else encodings[scheme.bits, scheme.symmetric]


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("awq", 4, 128, symmetric=False),
        Scheme("gptq", 4, 96),  # The last group is short.
        Scheme("gptq", 8, -1),
        Scheme("gptq", 8, 96, symmetric=False),
        Scheme("gptq", 4, 64, symmetric=False, act_order=True),
        Scheme("gptq_v2", 8, 32, act_order=True),
        Scheme("gptq_v2", 4, 16, act_order=True),
        Scheme("compressed", 4, -1, symmetric=False),
        Scheme("compressed", 4, 64, act_order=True),
        Scheme("compressed", 8, 64, symmetric=False, act_order=True),
    ],
    ids=str,
)
def test_values_are_exact_and_packed_where_a_layout_holds_them(
    written, tmp_path, caplog, monkeypatch, scheme
):
    monkeypatch.setattr("jaxinfer.checkpoints.tensors._PIECE_VALUES", 6000)
    checkpoint, plain = map(open_checkpoint, (written(scheme), str(tmp_path / "dequantised")))
    want = {name: plain.read(name) for name in plain.tensors if re.fullmatch(MATRICES, name)}
    assert_holds(checkpoint, want, encoding_of(scheme))
    assert set(checkpoint.expanded) == (set(want) if encoding_of(scheme) == "float32" else set())
    assert not caplog.text


@pytest.fixture(scope="module")
def exports(source, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    command = [sys.executable, "-m", "tests.support.int_oracles", source, root]
    environment = os.environ | {"PYTHONPATH": PACKERS}
    subprocess.run(command, check=True, cwd=Path(__file__).parents[4], env=environment)
    return root


@pytest.mark.skipif(not PACKERS, reason="needs JAXINFER_TEST_PACKERS; see support/int_oracles.py")
@pytest.mark.parametrize(("packer", "scheme"), CASES, ids=str)
def test_what_a_publishers_code_packed_has_the_values_that_it_unpacks(exports, packer, scheme):
    folder = exports / f"{packer}_{scheme}"
    want = dict(np.load(folder / "oracle.npz"))
    assert_holds(open_checkpoint(str(folder)), want, encoding_of(scheme))


@pytest.mark.parametrize(
    ("scheme", "dtype", "least", "steps"),
    [
        (Scheme("compressed", 8), ml_dtypes.bfloat16, -17, 0),
        (Scheme("compressed", 4), np.float16, -24, 0),
        (Scheme("compressed", 4, symmetric=False), np.float16, -24, 15 / 2048),
        (Scheme("compressed", 4, symmetric=False), ml_dtypes.bfloat16, -40, 15 / 2048),
        (Scheme("compressed", 4, symmetric=False), np.float32, -40, 30 / 2048),
        (Scheme("compressed", 8), np.float32, -40, 128 / 2048),
        (Scheme("compressed", 8, symmetric=False), np.float16, -24, 0),
        (Scheme("compressed", 8, symmetric=False), ml_dtypes.bfloat16, -17, 0),
        (Scheme("compressed", 8, symmetric=False), np.float32, -40, 255 / 2048),
    ],
    ids=str,
)
def test_rounding_to_float16_is_within_the_documented_bounds(written, scheme, dtype, least, steps):
    random = np.random.default_rng(0)
    scales = (2 ** random.uniform(least, 4, (64, 8)) * random.choice([-1, 1], (64, 8))).astype(
        dtype
    )
    words = (2 * scheme.bits, 8)
    zeros = None if scheme.symmetric else random.integers(-(2**31), 2**31, words, np.int32)
    folder = written(scheme, weight_scale=scales, weight_zero_point=zeros)
    tensor = open_checkpoint(folder).tensors[KEYS]
    sizes = abs(scales.astype(float)).repeat(32, axis=1)
    floors = {"q4_1": 2.0**-21, "q8_0": 2.0**-18, "q8_z": 2.0**-17}
    floor = 0 if least > -40 else floors[tensor.encoding]
    allowed = steps * sizes + floor * (sizes < 2.0**-14)
    assert (abs(decoded(tensor).astype(float) - tensor.read()) <= allowed).all()


def test_a_version_1_zero_point_of_0_borrows_from_its_neighbour(written):
    """GPTQModel writes these words for the zero points 0, 8, 8, ... and 8, 8, ..., 0."""
    scheme, zeros = Scheme("gptq", symmetric=False), np.uint32([0x7777776F, 0xF7777777])
    changes = {"qweight": np.zeros_like, "scales": np.ones_like}
    folder = written(scheme, qzeros=np.resize(zeros.view(np.int32), (8, 8)), **changes)
    assert list(-open_checkpoint(folder).read(KEYS)[:16, 0]) == [0, *[8] * 14, 0]


def test_modules_may_have_their_own_bits(source, tmp_path):
    wide = write_int(source, tmp_path / "wide", Scheme("gptq", 8, 64))
    tensor = open_checkpoint(str(wide)).tensors[OUT]
    module = dict(zip(("qweight", "scales", "qzeros", "g_idx"), tensor.parts, strict=True))

    def change(name, old):
        return {leaf: part.read() for leaf, part in module.items()} if name == OUT else old

    rules = {"dynamic": {"+:.*o_proj": {"bits": 8, "group_size": 64}, "-:.*visual.*": {}}}
    mixed = open_checkpoint(str(write_int(source, tmp_path / "mixed", GPTQ, change, rules)))
    assert (mixed.encoding(OUT), mixed.encoding(KEYS)) == ("q8_0", "q4_0")
    np.testing.assert_array_equal(mixed.read(OUT), tensor.read())


def test_a_bias_that_the_model_lacks_must_be_zero(written):
    checkpoint = open_checkpoint(written(GPTQ, bias=np.zeros(64, np.float16)))
    stored_model(checkpoint.config, None, checkpoint)
    checkpoint = open_checkpoint(written(GPTQ, bias=np.ones(64, np.float16)))
    with refused("k_proj.bias", "does not explain"):
        stored_model(checkpoint.config, None, checkpoint)


def compressed(group=None, **weights):
    config = COMPRESSED.config
    config["config_groups"]["group_0"]["weights"] |= weights
    config["config_groups"]["group_0"] |= group or {}
    return config


@pytest.mark.parametrize(
    ("section", "named"),
    [
        *((AWQ.config | {"version": name}, name) for name in ("gemv", "gemv_fast", "marlin")),
        (AWQ.config | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ.config | {"bits": 8}, "8 bits"),
        *((GPTQ.config | {"bits": bits}, f"{bits} bits") for bits in (2, 3, None, [4])),
        *((GPTQ.config | {"checkpoint_format": name}, name) for name in ("marlin", "bitblas")),
        (GPTQ.config | {"is_marlin_format": True}, "marlin"),
        (GPTQ.config | {"dynamic": {"+:.*": {"bits": 3}}}, "3 bits"),
        (GPTQ.config | {"dynamic": ["a"]}, "dynamic"),
        (GPTQ.config | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ.config | {"rotation": "hadamard"}, "rotation"),
        (GPTQ.config | {"group_size": 0}, "group_size"),
        (compressed({"input_activations": {"num_bits": 8}}, num_bits=8), "W8A8"),
        (compressed({"input_activations": {"type": "float"}}), "W4A8"),
        (compressed({"format": "marlin-24"}), "marlin-24"),
        (compressed() | {"format": "int-quantized"}, "int-quantized"),
        (compressed(num_bits=3), "3 bits"),
        (compressed(strategy="tensor"), "strategy 'tensor'"),
    ],
)
def test_an_unsupported_scheme_is_refused_without_any_weight_file(tmp_path, section, named):
    config = {"model_type": "llama", "quantization_config": section}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with refused("config.json", named):
        open_checkpoint(str(tmp_path))


def test_bad_headers_are_refused(written):
    both = compressed()
    both["config_groups"]["wide"] = compressed(num_bits=8, group_size=16)["config_groups"][
        "group_0"
    ]
    for scheme, changes, reason in [
        (AWQ, {"qzeros": None}, "has no qzeros"),
        (AWQ, {"qweight": np.transpose}, "fits no bits and group_size"),
        (GPTQ, {"qweight": np.int64}, "not a matrix of int32"),
        (GPTQ, {"g_idx": lambda g: g[1:]}, "each of 256 columns"),
        (COMPRESSED._replace(symmetric=False), {"weight_zero_point": None}, "fits no bits"),
        (COMPRESSED, {"config": both}, "fits more than one"),
    ]:
        with refused("model.safetensors", reason):
            open_checkpoint(written(scheme, **changes), weights=False)


@pytest.mark.parametrize(
    ("scheme", "changes", "reason"),
    [
        (GPTQ, {"qzeros": np.zeros_like}, "the config says that it is symmetric"),
        (GPTQ, {"g_idx": np.flip}, "does not set desc_act"),
        (ORDERED, {"g_idx": np.zeros_like}, "in groups of 32"),
        (ORDERED, {"g_idx": np.flip}, "another act-order"),
        (AWQ, {"scales": lambda s: s + np.inf}, "not finite"),
        (AWQ, {"scales": lambda s: s + 60000}, "too large for float16"),
    ],
)
def test_bad_values_are_refused_when_they_are_read(written, scheme, changes, reason):
    checkpoint = open_checkpoint(written(scheme, **changes))
    with refused("k_proj", reason):
        for tensor in checkpoint.tensors.values():
            tensor.read_encoded()
