"""Loads a mesh that has several replicas, or lies on several processes."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxinfer.hosts import Group
from jaxinfer.hosts.calls import Proxy, Replay

if TYPE_CHECKING:
    from compile_cache import CompileCache
    from jaxinfer.planning.plan import Plan
    from jaxinfer.runtime import DeviceRunner


class Replicas:
    """A runner for each replica, and all that is asked of a `DeviceRunner` but its steps."""

    def __init__(
        self, each: Sequence[Any], local: Sequence["DeviceRunner"], elsewhere: Mapping[str, int]
    ) -> None:
        """`elsewhere` sums the other processes' `stats`."""
        self.each = each
        self.plan, self.limits = local[0].plan, local[0].limits
        self.weights_ready_at = local[-1].weights_ready_at
        self._local, self._elsewhere = local, elsewhere

    @property
    def weights(self) -> tuple[Any, ...]:
        """The first replica's, to which `plan` belongs."""
        return self._local[0].weights

    @property
    def compiling(self) -> str | None:
        return next(filter(None, (runner.compiling for runner in self._local)), None)

    def wait_for_programs(self) -> None:
        for runner in self._local:
            runner.wait_for_programs()

    def wait_for_compiles(self) -> None:
        for runner in self._local:
            runner.wait_for_compiles()

    def stats(self) -> dict[str, int]:
        own = self._local[0].stats()  # A process has one cache, which counts for all its replicas.
        return {name: count + self._elsewhere.get(name, 0) for name, count in own.items()}

    def close(self) -> None:
        for runner in self._local:
            runner.close()


def runners_of(runner: Any) -> Sequence[Any]:
    return runner.each if isinstance(runner, Replicas) else [runner]


def load_replicas(
    plan: "Plan",
    load: Callable[["Plan"], "DeviceRunner"],
    cache: "CompileCache",
    group: Group | None,
) -> Replicas:
    """Every process calls it. In all but process 0, the runners then replay that one's calls."""
    from jaxinfer.hosts.collectives import connect

    with contextlib.ExitStack() as undo:
        if group is not None:
            connect(group, plan, cache)
        local: dict[int, DeviceRunner] = {}
        for index, replica in enumerate(plan.replicas):
            if replica.is_local:
                local[index] = load(replica)
                if group is None:  # A group ends its processes, and waits for no device.
                    undo.callback(local[index].close)
        runners = list(local.values())
        replicas = Replicas(runners, runners, {}) if group is None else _link(group, plan, local)
        undo.pop_all()
    return replicas


def _link(group: Group, plan: "Plan", local: Mapping[int, "DeviceRunner"]) -> Replicas:
    from jaxinfer.hosts.collectives import processes_of

    runners, each = list(local.values()), list[Any]()
    for runner in runners:
        runner.wait_for_programs()
    elsewhere: Counter[str] = Counter()
    for stats in group.gather(runners[0].stats())[1:]:
        elsewhere.update(stats)
    for index, processes in enumerate(map(processes_of, plan.replicas)):
        if group.leads:
            peers, own = [peer for peer in processes if peer], local.get(index)
            each.append(Proxy(group, index, peers, plan.limits, own) if peers else own)
        elif index in local:
            Replay(group, index, local[index], answers=processes[0] == group.id)
    return Replicas(each, runners, elsewhere)
