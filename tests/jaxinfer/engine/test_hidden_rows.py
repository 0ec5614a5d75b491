"""How jobs that want hidden states share prefill launches."""

from types import SimpleNamespace

import numpy as np

from jaxinfer.engine.runner import Sampling
from jaxinfer.engine.scheduler import Scheduler
from tests.jaxinfer.engine.harness import job_of
from tests.support.fake_runner import FakeRunner


class Echoing(FakeRunner):
    """A token's hidden state is its id."""

    def hidden(self, row):
        values = np.array(self.arguments("prefill")[-1][row].tokens, np.float32)[:, None]
        return SimpleNamespace(result=lambda: values)


def test_a_row_with_taps_goes_alone_and_its_pages_are_not_shared():
    runner, events = Echoing(), {}
    scheduler = Scheduler(runner)
    jobs = [
        job_of(range(first, first + 150), Sampling(), 0, hidden=taps)
        for first, taps in enumerate([(), (1,), (), (0, 1)])
    ]
    for index, job in enumerate(jobs):
        scheduler.add(scheduler.prepare(job, lambda event, i=index: events.update({i: event})))
    while scheduler.busy:
        scheduler.step()
    scheduler.audit()
    assert [events[i].hidden[:, 0].tolist() for i in range(4)] == [
        [*job.prompt.ids] for job in jobs
    ]
    launches = runner.arguments("prefill")
    assert [len(rows) for rows in launches if any(row.taps for row in rows)] == [1] * 6
    assert max(map(len, launches)) > 1 and scheduler.stats()["pages_cached"] == 2 * 2
