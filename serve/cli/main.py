"""Puts the commands together."""

import logging

import typer

from serve.cli import cache
from serve.cli.bench import bench
from serve.cli.chat import chat
from serve.cli.compile import compile_model
from serve.cli.generate import generate
from serve.cli.options import one_line_errors
from serve.cli.serve import serve

app = typer.Typer(
    help="Run language models on JAX: compile once, then serve.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in {
    "compile": compile_model,
    "serve": serve,
    "chat": chat,
    "generate": generate,
    "bench": bench,
}.items():
    app.command(name)(one_line_errors()(command))
app.add_typer(cache.app, name="cache")


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    with one_line_errors():
        app(prog_name="jaxinfer")
