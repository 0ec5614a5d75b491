"""Says how far a job is, and how long the rest will take."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from serve.batch.output_file import Tally

LOG_SECONDS = 10.0  # Between lines, where there is no terminal. Later, a tenth of the time so far,
_LONGEST_LOG_SECONDS = 300.0  # up to this.


class Pace:
    """Rates are this run's, so results of earlier runs do not flatter them."""

    def __init__(self, tally: Tally, tokens: Callable[[], int]) -> None:
        self.tally = tally
        self._tokens = tokens
        self._began = time.monotonic()
        self._done_before, self._failed_before = tally.done, tally.failed

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def describe(self) -> str:
        tally, seconds = self.tally, max(self.seconds, 1e-3)
        parts = [counts(tally), f"{self._tokens() / seconds:,.0f} tokens/s"]
        # A failure takes no time, so it says nothing of the rest.
        answered = (tally.done - self._done_before) - (tally.failed - self._failed_before)
        if answered:
            left = (tally.total - tally.done) * seconds / answered
            parts.append(f"{timedelta(seconds=round(left))} left")
        return ", ".join(parts)


def counts(tally: Tally) -> str:
    failed = f" ({tally.failed:,} with errors)" if tally.failed else ""
    return f"{tally.done:,} of {tally.total:,} done{failed}"


def say(line: str) -> None:
    """A log that has filled its disk, or a terminal that has gone, does not stop a job."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing(pace: Pace) -> Iterator[Callable[[], None]]:
    """Gives a function to call a few times a second."""
    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_interactive:
        yield _Log(pace).update
        return
    columns = (BarColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(pace.describe(), total=pace.tally.total, completed=pace.tally.done)
        yield lambda: bar.update(task, description=pace.describe(), completed=pace.tally.done)


class _Log:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._due = LOG_SECONDS

    def update(self) -> None:
        if (now := self._pace.seconds) >= self._due:
            say(self._pace.describe())
            self._due = now + min(max(LOG_SECONDS, now / 10), _LONGEST_LOG_SECONDS)
