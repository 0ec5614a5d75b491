"""`jaxinfer compile`."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from jaxinfer.errors import OptionError
from jaxinfer.service import ModelPlan, plan_model
from jaxinfer.startup.compiling import compile_apart, stay_off_the_gpu
from jaxinfer.startup.planning import start_up_lines
from serve.agreement import agree_on_plan
from serve.cli.hosts import host_flags, joined
from serve.cli.options import Model, RandomWeights, model_options

if TYPE_CHECKING:
    from compile_cache import Program

_MOST_PROCESSES = 10  # A default grid with a drafter has about twice as many large programs.
_PROCESS_BYTES = 3 * 2**30  # For a 27B, one peaks below 2 GiB, and a GPU's driver adds to that.


@host_flags
@model_options
def compile_model(
    model: Model,
    options: dict[str, object],
    hosts: dict[str, object],
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A card such as h100 or rtx4090, which need not be here. "
            "By default, this machine's device.",
            show_default=False,
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Threads or processes that compile; by default, by cores."),
    ] = None,
    random_weights: RandomWeights = False,
) -> None:
    """Fill the compile cache for every shape that these options can reach.

    Reads no weight values, and skips programs that are already cached.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # It leaves room for its own processes.
    if device is not None:
        if any(value is not None for value in hosts.values()):
            raise OptionError("--device compiles for the cards of one host, not for a group")
        stay_off_the_gpu()
    with joined("compile", hosts if device is None else {}) as group:
        planned = plan_model(
            model, options, random_weights=random_weights, group=group, card=device
        )
        if group is not None:
            agree_on_plan(group, planned, weights=False)
        _fill(planned, jobs)
        if group is not None:
            group.gather()


def _fill(planned: ModelPlan, jobs: int | None) -> None:
    from jaxinfer.hosts.collectives import connecting_programs

    programs, cache = planned.plan.programs() + connecting_programs(planned.plan), planned.cache
    typer.echo("\n".join(start_up_lines(planned)), err=True)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = ("Compiling", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    start = time.perf_counter()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(programs))

        def report(program: "Program", compiled: bool) -> None:
            bar.advance(task)
            if compiled:
                console.print(f"[{bar.tasks[0].completed}/{len(programs)}] {program.name}")

        done = _in_processes(planned, jobs, report, console) if _can_use_processes(planned) else {}
        rest = [program for program in programs if program.name not in done]
        compiled = sum(done.values()) + cache.fill(rest, jobs, report)
    typer.echo(
        f"{compiled} compiled and {len(programs) - compiled} already cached, "
        f"in {time.perf_counter() - start:.1f} s: {cache.folder}"
    )


def _in_processes(
    planned: ModelPlan,
    jobs: int | None,
    report: Callable[["Program", bool], None],
    console: Console,
) -> dict[str, bool]:
    """The programs that are done, and whether each had to be compiled."""
    missing = [one for one in planned.plan.programs() if not planned.cache.contains(one)]
    processes = min(len(missing), jobs or _default_processes())
    done: dict[str, bool] = {}
    if processes > 1:
        try:
            with contextlib.closing(compile_apart(planned, missing, processes)) as results:
                for program, compiled in results:
                    done[program.name] = compiled
                    report(program, compiled)
        except Exception as error:  # A GPU may admit one process only, or lack room for more.
            reason = str(error).partition("\n")[0]
            console.print(f"a compiling process failed, so this one does the rest: {reason}")
    return done


def _default_processes() -> int:
    """A container may see all of its host's cores, yet have little of its memory."""
    from jaxinfer.planning.device import host_memory

    room = host_memory() // _PROCESS_BYTES - 1  # This process is one of them.
    # Each keeps about three cores busy. Fewer share more of their kernels.
    return min((len(os.sched_getaffinity(0)) + 1) // 3, room, _MOST_PROCESSES)


def _can_use_processes(planned: ModelPlan) -> bool:
    """A TPU admits one process, and the processes of a group or of replicas plan differently."""
    plan = planned.plan
    return (
        planned.group is None and len(plan.replicas) == 1 and plan.device.handle.platform == "gpu"
    )
