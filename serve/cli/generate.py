"""`jaxinfer generate`."""

import contextlib
import dataclasses
import json
from typing import Annotated

import typer

from jaxinfer.errors import OptionError
from jaxinfer.service import Service
from serve.cli.options import Json, Model, model_options
from serve.cli.sampling import sampling_flags, sampling_params


@model_options
@sampling_flags
def generate(
    model: Model,
    options: dict[str, object],
    sampling: dict[str, object],
    prompt: Annotated[str, typer.Option(help="The text to continue, or with --chat to answer.")],
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's message, by the template.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Answer one prompt. With --json, each choice is one line."""
    params = sampling_params(sampling)
    if not as_json and sampling.keys() & {"logprobs", "prompt_logprobs"}:
        raise OptionError("--logprobs and --prompt-logprobs need --json")
    with contextlib.closing(Service.open(model, options)) as service:
        if chat:
            request = service.prepare(messages=[{"role": "user", "content": prompt}], params=params)
        else:
            request = service.prepare(prompt=prompt, params=params)
        if as_json:
            for choice in service.complete([request]):
                print(json.dumps(dataclasses.asdict(choice)))
        elif len(request.jobs) > 1:
            for choice in service.complete([request]):
                print(f"--- choice {choice.index} ---\n{choice.text}")
        else:
            for delta in service.stream(request):
                print(delta.text, end="", flush=True)
            print()
