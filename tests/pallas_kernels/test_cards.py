"""The kernels compile for cards that we do not have. Too much shared memory fails the lowering."""

import re

import pytest

from jaxinfer.planning.cards import find_card
from pallas_kernels.check.samples import samples
from pallas_kernels.lowering import ampere
from pallas_kernels.matmul.decoders import assembly
from pallas_kernels.matmul.tables import tables_for
from tests.support.cuda import need_cuda_plugin
from tests.support.kernels import THOROUGH, lowers_kernels, thorough
from tests.support.ptxas import kernel_around, ptx_of, spilled_bytes

pytestmark = [lowers_kernels, pytest.mark.slow]
SAMPLES = {sample.name: sample for sample in samples()}
# The largest heads need the most shared memory and registers, and prefill has the same decoders.
REPEATS = r"(64|128), (fp8|bfp8|q8k_tq3v)|(bfp8|q8k_tq3v), prefill|(64|128), \w+, prefill"
REPEATS += r"|gated matmul (?!bfloat16|q4_k|q8_0|iq2_xxs|fp8,)\w+, prefill"
REPEATS += r"|gated matmul (bfloat16|iq2_xxs)$|^matmul \w+, prefill|squared.*prefill"
REPEATS += r"|(128|256), bfloat16, windowed|wide heads, prefill"
REPEATS += r"|\d+ (pages|sequences)|FP8 rows"  # Off Hopper, these run others' kernels.
# These have the same kernel as another format, around their own decoder.
DECODERS_ONLY = ["q2_k", "q3_k", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs", "mxfp4"]
DECODERS_ONLY += ["q8_z"]
REPEATS += rf"|matmul ({'|'.join(DECODERS_ONLY)})$"


def matching(pattern):
    return [name for name in SAMPLES if re.search(pattern, name)]


def test_every_kernel_fits_99_kib_and_has_only_instructions_that_all_cards_take():
    need_cuda_plugin()
    names = [name for name in SAMPLES if THOROUGH or name not in matching(REPEATS)]
    for name, kernels in ptx_of(names, "rtx4090", compiled_as="a100-80gb").items():
        for ptx in kernels:  # Mosaic has just assembled it for sm_80.
            for architecture in ("sm_86", "sm_100", "sm_120", "sm_121"):
                spilled_bytes(ptx, architecture, optimised=False)
            may_spill = SAMPLES[name].prefill
            assert not spilled_bytes(ptx, "sm_89", optimised=not may_spill) or may_spill, name


@pytest.mark.parametrize("format", DECODERS_ONLY)
def test_a_decoder_alone_assembles(format):
    need_cuda_plugin()
    text = assembly(format, tables_for([format]).get(format))
    for architecture, own in (("sm_90", text), ("sm_89", ampere.rewritten(text))):
        assert not spilled_bytes(kernel_around(own, architecture), architecture)


@pytest.mark.parametrize("formats", [("q3_k", "iq3_s", "mxfp4"), thorough(DECODERS_ONLY)])
def test_experts_in_those_formats_fit_99_kib_and_do_not_spill(formats):
    need_cuda_plugin()
    for name, kernels in ptx_of([f"experts {format}" for format in formats], "rtx4090").items():
        assert not any(spilled_bytes(ptx, "sm_89") for ptx in kernels), name


@pytest.mark.parametrize(
    ("card", "pattern"),
    [
        # With more shared memory, these take more stages, tiles or warpgroups.
        ("a100-80gb", r"256, (fp8|q8k_tq3v)$|latent.*fp8$|Delta.*prefill|experts iq2.*prefill"),
        ("b200", r"256, fp8$|latent.*fp8$"),
        ("rtx5090", r"128, bfloat16$"),
        ("spark", r"matmul nvfp4$|256, bfp8$"),
        *(
            thorough(one, "")
            for one in ("a100-80gb", "rtx3090", "b200", "rtx5090", "spark", "h100")
        ),
    ],
)
def test_the_compiler_takes_the_kernels_for_a_card_and_no_decode_kernel_spills(card, pattern):
    need_cuda_plugin()
    for name, kernels in ptx_of(matching(pattern), card).items():
        for ptx in kernels:
            architecture = re.search(r"\.target (\w+)", ptx)[1]
            assert architecture.startswith(find_card(card).target.architecture), name
            assert SAMPLES[name].prefill or not spilled_bytes(ptx, architecture), name


@pytest.mark.parametrize("pattern", ["segment", thorough(r"^matmul \w+$")])
def test_nothing_spills_on_hopper(pattern):
    need_cuda_plugin()
    for name, (ptx,) in ptx_of(matching(pattern), "h100").items():
        assert "wgmma" in ptx and not spilled_bytes(ptx, "sm_90a"), name
