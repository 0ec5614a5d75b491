"""XLA orders a round's kernels as those that read their inputs early need."""

import re
from dataclasses import replace

from jaxinfer.service import plan_model
from jaxinfer.startup import planning
from tests.support.cuda import absent_h100
from tests.support.kernels import lowers_kernels

FREE = ("bitcast", "get-tuple-element", "tuple")


def schedule(text):
    """Each kernel's name, and the places of the kernels that made its operands."""
    kernels, makers = [], {}
    entry = text[text.index("\nENTRY") :]
    for name, op, operands, rest in re.findall(r"(%\S+) = .*? ([a-z-]+)\((.*?)\)(.*)", entry):
        made = {place for one in re.findall(r"%[\w.-]+", operands) for place in makers[one]}
        makers[name] = made if op in (*FREE, "parameter", "constant") else {len(kernels)}
        if op not in (*FREE, "parameter", "constant"):
            kernels.append(("".join(re.findall(r"/(\w+)/mpmd_map", rest)), made))
    return kernels


@lowers_kernels
def test_a_recurrent_step_reads_nothing_early_that_may_not_be_there(monkeypatch):
    absent_h100()
    plan = planning._plan

    def three_layers(asked, *rest):
        config = replace(asked.config, blocks=asked.config.blocks[:3])
        return plan(asked._replace(config=config), *rest)

    monkeypatch.setattr(planning, "_plan", three_layers)
    options = {"max_batch": 1, "max_context": 256, "k": 1, "vision": False}
    planned = plan_model("Qwen3.5-27B:Q4_K_M", options, random_weights=True, card="h100")
    program = planned.plan.catalog.serving[planned.plan.catalog.decode_name(1, 1)]
    kernels = schedule(program.compile(program.lower()).as_text())
    steps = [place for place, (name, _) in enumerate(kernels) if name == "delta_step"]
    assert len(steps) == 6
    for place in steps[:3]:  # These verify. Their partial sums must be the last thing made.
        assert kernels[max(kernels[place][1])][0].startswith("matmul")
    for place in steps[4:]:  # These commit, beside the first that does.
        assert max(kernels[place][1]) <= steps[3] < place
