"""`jaxinfer batch`."""

from pathlib import Path
from typing import Annotated

import typer

from serve.batch.input_file import Format
from serve.batch.job import Finished, Order, checked_job
from serve.batch.translation import service_defaults
from serve.cli.hosts import follow, host_flags, joined, open_ready
from serve.cli.options import Model, WatchdogSeconds, model_options
from serve.cli.sampling import sampling_flags, sampling_params
from serve.exiting import close_or_exit


@host_flags
@model_options
@sampling_flags
def batch(
    model: Model,
    options: dict[str, object],
    sampling: dict[str, object],
    hosts: dict[str, object],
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
    with joined("batch", hosts) as group:
        if group is not None and not group.leads:
            follow(group, model, options)
        flags, names = sampling_params(sampling), served_model_name or ()
        order = Order(source, output, input_format, flags, chat, names, job_seed)
        try:
            with checked_job(order) as job:
                defaults = service_defaults(flags)
                service = open_ready(
                    group, model, options, defaults=defaults, check=job.check_model
                )
                try:
                    if watchdog_seconds:
                        service.watch(watchdog_seconds)
                    job.run(service)
                finally:
                    close_or_exit(service)
        except Finished as finished:
            typer.echo(finished, err=True)
