"""Concurrent, cached, preempted and scored replies equal solo ones in every weight and KV format.

Files that mix formats cover many in one model, and one small pool serves all the comparisons, so
that each case compiles its programs once.
"""

import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.service import estimate_model
from pallas_kernels import KV_FORMATS
from pallas_kernels.formats.encodings import ENCODINGS
from tests.support.checkpoints import write_tiny
from tests.support.gguf_files import PACKED, write_gguf
from tests.support.int_checkpoints import Scheme, write_int
from tests.support.kernels import ON_GPU
from tests.support.packed import fewer_programs, stay_packed
from tests.support.quantised_checkpoints import write_quantised

pytestmark = [pytest.mark.optimised, pytest.mark.slow]

# The kernels pad a batch to 8 rows, so only a ninth stream changes their shape.
STREAMS = 9 if ON_GPU else 4
LENGTHS = [100, 1, 1, 1, 60, 33, 9, 40, 25][:STREAMS]
PAGES = 2 * STREAMS + 1  # Enough to start every stream, and too few to finish them.
REPLY = 140

MODELS = {
    "ggml": lambda folder: write_gguf(folder / "tiny.gguf", "qwen3", types=PACKED),
    "ggml-reversed": lambda folder: write_gguf(folder / "tiny.gguf", "qwen3", types=PACKED[::-1]),
    "floats": lambda folder: write_gguf(folder / "tiny.gguf", "qwen3", types=["F16"]),
    "mixed": lambda folder: write_quantised(folder, "mixed").folder,
    "fp8-with-kv-scales": lambda folder: write_quantised(folder, "fp8_modelopt").folder,
    "zero-points": lambda folder: write_int(
        write_tiny(folder / "source", "qwen3"), folder / "model", Scheme("gptq", 8, 32, False)
    ),
}
EVERYWHERE = [  # A model, `quant` and `kv_dtype`.
    ("mixed", None, "bfp8"),
    ("mixed", None, None),
]
IF_THOROUGH = [("ggml", None, "q8k_tq3v"), ("fp8-with-kv-scales", "bfp4", None)]
IF_THOROUGH += [("zero-points", None, None)]
ON_A_GPU = [
    ("ggml-reversed", None, "bf16"),
    ("floats", "bfp8", "fp8"),
    ("floats", "nvfp4", "bfp8"),
    ("fp8-with-kv-scales", None, "q8k_tq3v"),
]


def test_the_cases_cover_every_format(tmp_path):
    weights, pools = set(), set()
    for index, (model, quant, kv_dtype) in enumerate(EVERYWHERE + IF_THOROUGH + ON_A_GPU):
        options = {"quant": quant, "kv_dtype": kv_dtype}
        report = estimate_model(MODELS[model](tmp_path / str(index)), options, device="h100")
        weights.update(report["formats"])
        pools.add(report["kv_dtype"])
    assert weights == {"bfloat16", *ENCODINGS}
    assert pools == {"bfloat16", *KV_FORMATS}


@pytest.mark.parametrize(
    ("model", "quant", "kv_dtype"),
    [
        *EVERYWHERE,
        *(pytest.param(*case, marks=pytest.mark.thorough) for case in IF_THOROUGH),
        *(pytest.param(*case, marks=pytest.mark.gpu) for case in ON_A_GPU),
    ],
)
def test_a_reply_depends_on_its_request_alone(tmp_path, monkeypatch, model, quant, kv_dtype):
    if model != "mixed":  # A CPU's portable path expands that one at load.
        stay_packed(monkeypatch)
    fewer_programs(monkeypatch)
    path = MODELS[model](tmp_path)
    options = {"quant": quant, "kv_dtype": kv_dtype, "max_batch": STREAMS, "max_context": 256}
    if kv_dtype and not ON_GPU:  # As on a CPU with no compiler.
        options["kernels"] = "portable"
    options["kv_cache_bytes"] = PAGES * 64 * estimate_model(path, options)["kv_bytes_per_token"]
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 328, length).tolist() for length in LENGTHS]
    params = [
        SamplingParams(temperature=i % 2, seed=i, max_tokens=REPLY - i, ignore_eos=True, logprobs=5)
        for i in range(STREAMS)
    ]

    def answers(llm, which):
        return [(o.token_ids, o.logprobs) for o in llm.generate(prompts[which], params[which])]

    with LLM(path, **options, prefix_cache=False) as llm:
        solo = [answers(llm, slice(i, i + 1))[0] for i in range(STREAMS)]
        assert len({token for tokens, _ in solo for token in tokens}) > REPLY
        assert llm.stats()["swaps"] == 0
        assert answers(llm, slice(None)) == solo
        assert llm.stats()["swaps"] > 0
        scores = llm.score([tokens for tokens, _ in solo], context=prompts)
        assert [s.logprobs for s in scores] == [[one.logprob for one in lps] for _, lps in solo]
    with LLM(path, **options) as llm:
        llm.generate([prompts[0][:70] + [5] * 9], SamplingParams(max_tokens=1))
        assert answers(llm, slice(1)) == solo[:1]
        assert llm.stats()["cached_tokens"] == 64
