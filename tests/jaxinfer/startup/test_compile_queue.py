import itertools

import pytest

from jaxinfer.service import plan_model
from jaxinfer.startup.compile_queue import CompileQueue

EIGHT_TOKENS = [(1, 7), (4, 1), (8, 0)]


@pytest.fixture(scope="module")
def catalog():
    options = {"max_batch": 8, "max_context": 256, "spec": "ngram"}
    return plan_model("Qwen3-0.6B", options, random_weights=True).plan.catalog


def dealt(catalog, programs, processes):
    """Each program's name with its process, in order, when those take turns."""
    queue = CompileQueue(catalog, programs)
    turns = ((queue.take(process), process) for process in itertools.cycle(range(processes)))
    return [(one.name, process) for one, process in itertools.takewhile(lambda x: x[0], turns)]


@pytest.mark.parametrize("processes", [2, 3, 5])
def test_steps_with_equally_many_tokens_go_to_one_process(catalog, processes):
    order = dealt(catalog, catalog.all.values(), processes)
    assert sorted(name for name, _ in order) == sorted(catalog.all)
    for shapes in (EIGHT_TOKENS, [(1, 3), (4, 0)]):
        assert len({dict(order)[catalog.decode_name(*shape)] for shape in shapes}) == 1


def test_rounds_start_first_and_small_programs_last(catalog):
    names = [name for name, _ in dealt(catalog, catalog.all.values(), 3)]
    assert names[:3] == [catalog.decode_name(1, k) for k in (1, 3, 7)]
    assert names.index(catalog.prefill_name(4)) < names.index("patch")


def test_an_idle_process_takes_what_is_left_of_anothers(catalog):
    programs = [catalog.all[catalog.decode_name(*shape)] for shape in EIGHT_TOKENS]
    assert [process for _, process in dealt(catalog, programs, 3)] == [0, 1, 2]
