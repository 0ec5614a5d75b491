"""What is measured. Imports no JAX."""

from dataclasses import dataclass, replace
from typing import Literal

SAMPLED = (("temperature", 0.7), ("top_p", 0.9), ("top_k", 40))
LONG = 32768
CARD = "NVIDIA H100 80GB HBM3"  # The targets, limits and recorded figures hold for this one.
MOST_COST = 0.03  # Of top-p, and of default options.


@dataclass(frozen=True)
class Model:
    title: str
    name: str  # A shipped shape, or a file.
    file: tuple[str, str] | None = None  # How `benchmarks.random_gguf` names the same.
    plain: bool = False  # A shipped shape in bfloat16, which transformers can hold as it is.
    defaults: bool = False  # Whether it loads with no options, and not with those of its rows.


@dataclass(frozen=True)
class Row:
    key: str
    model: Model
    work: str
    target: float | None = None
    peer: float | None = None  # llama.cpp on an H100, as docs/performance.md describes.
    kind: Literal["decode", "prefill", "stall", "load"] = "decode"
    streams: int = 1
    prompt: int = 128
    output: int = 128
    sampling: tuple[tuple[str, float], ...] = SAMPLED
    vllm: float | None = None  # On an H100, as docs/performance.md describes.

    @property
    def unit(self) -> str:
        return "ms" if self.kind == "stall" else "tok/s"


def one(key: str, model: Model, target: float | None = None, peer: float | None = None) -> Row:
    return Row(key, model, "one stream", target, peer)


def many(key: str, model: Model, target: float | None = None, peer: float | None = None) -> Row:
    return Row(key, model, "32 streams", target, peer, streams=32)


def prefill(key: str, model: Model, target: float | None = None, peer: float | None = None) -> Row:
    return Row(key, model, "prefill 2048", target, peer, "prefill", prompt=2048, output=1)


def with_defaults(key: str, model: Model) -> Row:
    unset = replace(model, file=None, defaults=True)
    return Row(f"{key}-defaults", unset, "one stream, default options")


def rows_for(file: str) -> list[Row]:
    model = Model(file.rpartition("/")[2], file)
    eight = Row("eight", model, "8 streams", streams=8)
    return [one("one", model), eight, many("many", model), prefill("prefill", model)]


_27B = Model("27B Q4_K_M", "Qwen3.5-27B:Q4_K_M", ("qwen35-27b", "Q4_K_M"))
_32B = Model("32B Q4_K_M", "Qwen3-32B:Q4_K_M", ("qwen3-32b", "Q4_K_M"))
_MOE = Model("35B-A3B Q4_K_M", "Qwen3.5-35B-A3B:Q4_K_M", ("qwen35-35b-a3b", "Q4_K_M"))
_8B = Model("8B Q4_K_M", "Qwen3-8B:Q4_K_M", ("qwen3-8b", "Q4_K_M"))
_8B_BF16 = Model("8B BF16", "Qwen3-8B", ("qwen3-8b", "BF16"), plain=True)
_27B_FP8 = Model("27B FP8", "Qwen3.8-27B-FP8")
_TOP_P = (("temperature", 0.7), ("top_p", 0.9))

ROWS = [
    one("27b", _27B, 155, 81.8),
    one("32b", _32B, 110, 74.6),
    one("moe", _MOE, 620, 241.3),
    one("8b", _8B, 480, 252.1),
    one("27b-q8", Model("27B Q8_0", "Qwen3.5-27B:Q8_0", ("qwen35-27b", "Q8_0")), 85, 69.7),
    one("8b-bf16", _8B_BF16, 168, 163.5),
    one("27b-fp8", _27B_FP8, 85),
    Row("32b-long", _32B, "one stream at 32k", 80, 58.5, prompt=LONG),
    many("27b-many", _27B, 1800, 707),
    many("moe-many", _MOE, 2600, 1323),
    prefill("27b-prefill", _27B, 8000, 2873),
    prefill("moe-prefill", _MOE, 25000, 10942),
    Row("moe-greedy", _MOE, "one stream, greedy", sampling=(("temperature", 0),)),
    Row("moe-top-p", _MOE, "one stream, top-p alone", sampling=_TOP_P),
    with_defaults("27b", _27B),
    with_defaults("moe", _MOE),
    with_defaults("8b", _8B),
    Row("32b-stall", _32B, "longest wait beside a 32k prefill", 153, None, "stall", 2, LONG),
]

_T_SEARCH = Model("T-Search NVFP4", "t-search-nvfp4")
_BOLT = Model("Nemotron 3.5 Bolt", "nemotron-3.5-bolt")
_MISTRAL = Model("Mistral Small 4 NVFP4", "mistral-small-4-nvfp4")
_OTHERS = {"t-search": _T_SEARCH, "bolt": _BOLT, "mistral": _MISTRAL}
_OTHERS["gemma"] = Model("Gemma 3 27B Q4_K_M", "gemma-3-27b-it:Q4_K_M")
_OTHERS["gpt-oss"] = Model("gpt-oss-20b MXFP4", "gpt-oss-20b")

_ONE_STREAM = {"t-search": 420, "bolt": 320, "mistral": 330}  # Targets.

_GREEDY = (("temperature", 0),)
_LOADS = {
    "short": (128, 128, 256),
    "mixed": (128, 1024, 128),
    "2k": (1, 2048, 1),
    "16k": (1, 16384, 1),
}


def under_load(key: str, model: Model, *figures: tuple[float, float]) -> list[Row]:
    """Each figure is a target, and vLLM's."""
    rows = []
    for (name, (streams, prompt, output)), (target, vllm) in zip(
        _LOADS.items(), figures, strict=True
    ):
        work = f"{streams} x ({prompt} + {output})" if streams > 1 else f"prefill {prompt}"
        kind: Literal["load", "prefill"] = "load" if streams > 1 else "prefill"
        sizes = (streams, prompt, output)
        rows.append(Row(f"{key}-{name}", model, work, target, None, kind, *sizes, _GREEDY, vllm))
    return rows


LOAD_ROWS = [
    *under_load("8b-bf16", _8B_BF16, (12700, 12063), (3400, 3370), (41000, 40256), (33000, 32511)),
    *under_load("32b", _32B, (4800, 4775), (980, 1072), (10000, 11354), (8200, 9051)),
    *under_load("27b-fp8", _27B_FP8, (3500, 2923), (1250, 1094), (15000, 14234), (14000, 13238)),
    *under_load("t-search", _T_SEARCH, (7000, 6359), (3400, 3085), (42000, 18364), (45000, 40321)),
]

# Measured only when named.
OTHER_ROWS = [
    *(
        row(key + suffix, model, _ONE_STREAM.get(key + suffix))
        for key, model in _OTHERS.items()
        for row, suffix in ((one, ""), (many, "-many"), (prefill, "-prefill"))
    ),
    *(with_defaults(key, model) for key, model in _OTHERS.items()),
    Row("t-search-long", _T_SEARCH, "one stream at 250k", prompt=250_000),
    *LOAD_ROWS,
]
