"""SmolLM2-135M as llama.cpp's own tools write it. scripts/make-gguf.sh makes the files."""

import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from jaxinfer import LLM
from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.conversion import convert
from jaxinfer.startup.planning import tokenizer_of
from tests.support.fetched import fetched

pytestmark = [pytest.mark.hub, pytest.mark.slow]

TYPES = {
    "Q4_K_M": {"F32", "Q5_0", "Q8_0", "Q4_K", "Q6_K"},
    "MIXED": {"F32", "Q4_0", "Q4_1", "Q5_1", "Q5_K", "IQ4_NL"},
}
TEXTS = [
    "The capital of France is Paris, and 1234567 + 89 = 1234656. Isn't that so?",
    "def f(x):\r\n\treturn  x ** 2   # two   spaces\n\n\n",
    "naïve café, 東京, Привет, é, 👩‍👩‍👧 and  non-breaking",
    "<|im_start|>user\nhi<|im_end|> <repo_name><|endoftext|>",
    " leading and trailing ",
]


def llama_cpp_file(kind):
    return fetched(f"SmolLM2-135M-Instruct-{kind}.gguf")


@pytest.mark.parametrize(
    "kind", [k if k == "MIXED" else pytest.param(k, marks=pytest.mark.thorough) for k in TYPES]
)
@pytest.mark.usefixtures("no_early_compiles")
def test_logits_agree_with_transformers_on_the_same_file(kind, smollm):
    path = llama_cpp_file(kind)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == TYPES[kind]
    ids = transformers.AutoTokenizer.from_pretrained(smollm).encode(TEXTS[0])
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    with torch.no_grad():
        want = oracle(torch.tensor([ids])).logits[0].numpy()
    with LLM(path, dtype="float32", max_batch=1, max_context=64) as llm:
        np.testing.assert_allclose(llm.logits(ids), want, rtol=0, atol=1e-3)


@pytest.mark.parametrize("converted", [False, True], ids=["gguf", "converted"])
def test_token_ids_equal_the_original_tokenizers(smollm, converted, tmp_path):
    path = llama_cpp_file("Q4_K_M")
    if converted:
        convert(str(path), tmp_path / "out", {})
    ours = tokenizer_of(open_checkpoint(str(tmp_path / "out" if converted else path)))
    original = transformers.AutoTokenizer.from_pretrained(smollm)
    for text in [*TEXTS, Path(os.__file__).read_text(encoding="utf-8")]:
        ids = original.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == original.decode(ids)
    assert ours.eos_token_id == original.eos_token_id
    messages = [{"role": "user", "content": TEXTS[0]}]
    want = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(messages) == want
