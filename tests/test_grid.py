"""The check that `benchmarks.grid` makes on a GPU, here on a tiny hybrid with its MTP head."""

import pytest

from benchmarks.grid import cases, checks
from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.checkpoints.families import FAMILIES
from jaxinfer.runtime import Asked
from tests.support.families import write_family


def test_every_family_has_a_case():
    other_spellings = {"qwen3_5_text", "qwen3_5_moe_text", "nemotron_h_puzzle"}
    covered = {cases.asked_for(name).config.family for name in cases.CASES}
    assert covered == FAMILIES.keys() - other_spellings


@pytest.mark.thorough
@pytest.mark.optimised
def test_it_reaches_every_program(tmp_path, monkeypatch):
    tiny = open_checkpoint(str(write_family(tmp_path, "qwen3_5", mtp=True, dtype="bfloat16")))
    asked = Asked(tiny.config, None, None, tiny.mtp.drafter)
    monkeypatch.setattr(cases, "asked_for", lambda _: asked)
    assert "programs" in checks.check_case("qwen3_5", 4)
