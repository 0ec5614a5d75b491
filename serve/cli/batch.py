"""`jaxinfer batch`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from jaxinfer.params import SamplingParams
from jaxinfer.service import Service
from serve.batch.input_file import Format
from serve.batch.job import Finished, Job, Order, checked_job
from serve.batch.translation import service_defaults
from serve.cli.options import Model, WatchdogSeconds, model_options
from serve.cli.sampling import sampling_flags, sampling_params
from serve.running import close_or_exit


@model_options
@sampling_flags
def batch(
    model: Model,
    options: dict[str, object],
    sampling: dict[str, object],
    source: Annotated[
        Path,
        typer.Option(
            "--input", "-i", help="OpenAI batch lines, or plain lines of prompts or messages."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The results, a line each, as they finish.")
    ],
    input_format: Annotated[
        Format, typer.Option(help="text is one prompt a line, as auto takes a .txt file to be.")
    ] = Format.AUTO,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send plain prompts as users' messages, by the template.")
    ] = False,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="What the lines call the model. Repeat it for aliases."),
    ] = None,
    job_seed: Annotated[
        int | None,
        typer.Option(
            min=0, max=2**64 - 1, help="Unseeded requests derive seeds from it. Default: random."
        ),
    ] = None,
    watchdog_seconds: WatchdogSeconds = 300,
) -> None:
    """Answer a file of requests. If it is stopped or killed, the same command resumes."""
    flags = sampling_params(sampling)
    order = Order(source, output, input_format, flags, chat, served_model_name or (), job_seed)
    try:
        with checked_job(order) as job, _opened(model, options, flags, job) as service:
            if watchdog_seconds:
                service.watch(watchdog_seconds)
            job.run(service)
    except Finished as finished:
        typer.echo(finished, err=True)


@contextlib.contextmanager
def _opened(
    model: str, options: dict[str, object], flags: SamplingParams, job: Job
) -> Iterator[Service]:
    service = Service.open(model, options, defaults=service_defaults(flags), check=job.check_model)
    try:
        service.runner.wait_for_programs()
    except BaseException:
        service.close()  # It may have to wait for a compile, which is no fault of the device.
        raise
    try:
        yield service
    finally:
        close_or_exit(service)
