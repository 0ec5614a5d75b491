"""What the commands share: flags made from dataclasses, and errors printed as one line.

@app.command()
@one_line_errors()
@model_options
def verify(model: Model, options: dict[str, object]) -> None: ...
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import typer

from jaxinfer.errors import JaxinferError
from jaxinfer.options import Options

Command = Callable[..., None]

MODEL_HELP = "A Hugging Face id, a folder of safetensors, a GGUF file, or a recipe."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
RandomWeights = Annotated[
    bool,
    typer.Option(
        "--random-weights",
        help="Use the model's shape and none of its weights. MODEL may name a shipped shape, "
        "such as Qwen3-8B.",
    ),
]
WatchdogSeconds = Annotated[
    float,
    typer.Option(
        min=0, max=1e6, help="A device that is silent for this long has failed; 0 is never."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Prints an error that the user can act on and exits with 1. Also works as a decorator."""
    try:
        yield
    except Exception as error:
        if not is_for_the_user(error):
            raise
        typer.echo(f"error: {' '.join(str(error).splitlines())}", err=True)
        raise SystemExit(1) from None


def is_for_the_user(error: Exception) -> bool:
    # Importing the cache brings in JAX, and a cache that was never imported has raised nothing.
    cache = sys.modules.get("compile_cache")
    return isinstance(error, (JaxinferError, cache.CacheError) if cache else JaxinferError)


def flag(name: str, kind: Any, text: str, metavar: str | None = None) -> inspect.Parameter:
    """A flag whose value is None unless the user gives it."""
    option = typer.Option(help=text, metavar=metavar, show_default=False)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def gather_flags(into: str, flags: Sequence[inspect.Parameter]) -> Callable[[Command], Command]:
    """Shows `flags` in place of the parameter `into`, which gets a dict of those that were given.

    Unset flags are left out so that they do not override a recipe.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {one.name: arguments.pop(one.name) for one in flags}
            given = {name: value for name, value in values.items() if value not in (None, [])}
            command(**arguments, **{into: given})

        own = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command, eval_str=True).parameters.values()
            if parameter.name != into
        ]
        wrapper.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {one.name: one.annotation for one in [*own, *flags]}
        return wrapper

    return decorate


def _option_flag(field: dataclasses.Field[Any], hint: Any) -> inspect.Parameter:
    """Options checks the values, so a flag needs only the plainest type that can spell them."""
    text = field.metadata["help"]
    if field.name.endswith("_bytes"):
        return flag(field.name, str, text, "SIZE")
    kind = next((kind for kind in (bool, int, float) if hint in (kind, kind | None)), str)
    return flag(field.name, kind, text)


_HINTS = typing.get_type_hints(Options)
model_options = gather_flags(
    "options", [_option_flag(field, _HINTS[field.name]) for field in dataclasses.fields(Options)]
)
