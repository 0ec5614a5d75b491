"""What FP8 activations cost in accuracy, on real weights. Prints a Markdown table.

    python -m benchmarks.fp8_activations

It writes the model in FP8, with a scale for each block as Qwen does and then with one for each
matrix, and compares logits with those of the original in float32.
The reference is transformers on the same weights, with inputs rounded by compressed-tensors.
"""

import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.quant_quality import MODEL, TOKENS, distance, heading, logprobs, row
from tests.support.quantised_oracles import quantise_inputs

_BLOCK = 128
_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def write_in_fp8(model: torch.nn.Module, folder: Path, in_blocks: bool) -> None:
    """The model's own weights become the values that were written."""
    tensors = {name: value.bfloat16() for name, value in model.named_parameters()}
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):
            weight, (rows, columns) = layer.weight.data, layer.weight.shape
            each = scales = weight.abs().max() / 448
            if in_blocks:
                scales = torch.max_pool2d(weight.abs()[None], _BLOCK, ceil_mode=True)[0] / 448
                each = scales.kron(torch.ones(_BLOCK, _BLOCK))[:rows, :columns]
            codes = (weight / each).to(torch.float8_e4m3fn)
            tensors |= {f"{name}.weight": codes, f"{name}.weight_scale{'_inv' * in_blocks}": scales}
            weight.copy_(codes.float() * each)
    save_file(tensors, folder / "model.safetensors")
    blocks = {"weight_block_size": [_BLOCK] * 2} if in_blocks else {}
    config = model.config.to_dict() | {"quantization_config": _CONFIG | blocks}
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def main(in_blocks: bool) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL).encode(topics["execmodel"])[:TOKENS]

    def theirs() -> torch.Tensor:
        return model(torch.tensor([ids])).logits[0].double().log_softmax(-1)

    want = theirs()
    print(f"{MODEL}, {len(ids)} tokens of Python's help('execmodel')")
    heading(
        f"With scales by {'block' if in_blocks else 'matrix'}", "KL divergence", "Same top token"
    )
    with tempfile.TemporaryDirectory() as folder:
        write_in_fp8(model, Path(folder), in_blocks)
        for kind in ("dtype", "fp8"):
            row(f"`activations={kind}`", *distance(want, logprobs(folder, ids, activations=kind)))
    quantise_inputs(model, "FP8_BLOCK" if in_blocks else "FP8_DYNAMIC")
    row("The reference", *distance(want, theirs()))


if __name__ == "__main__":
    main(in_blocks=True)
    main(in_blocks=False)
