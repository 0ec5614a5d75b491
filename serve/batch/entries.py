"""The requests of an input file: what each one is, and what they are as a whole."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxinfer import checks
from jaxinfer.checks import Invalid, show
from serve.api import wire
from serve.api.errors import ApiError
from serve.batch import json_stream
from serve.batch.errors import JobError
from serve.batch.input_file import UNDECODABLE, InputFile
from serve.batch.json_stream import MAX_CHARACTERS

CustomId = str | int

_MAX_MODELS = 16
_LEADING_ID = re.compile(r'\s*\{\s*"custom_id"\s*:\s*("([^"\\]|\\.)*+"|-?\d+)')


@dataclass(frozen=True)
class Fault:
    """Why a line is no request."""

    code: str
    message: str


@dataclass(frozen=True)
class Entry:
    number: int  # Counted from 1 without blank lines, so it is the same however a file is saved.
    line: int  # As an editor counts.
    text: str
    value: Any = None
    custom_id: CustomId | None = None
    fault: Fault | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it lacks OpenAI's envelope."""
        enveloped = isinstance(self.value, dict) and any(
            self.value.get(key) is not None for key in ("url", "body")
        )
        return not enveloped

    @property
    def body(self) -> dict[str, Any]:
        """The fields that it gives, unchecked."""
        if isinstance(self.value, str | list):
            return {"prompt" if isinstance(self.value, str) else "messages": self.value}
        body = self.value if self.is_plain else self.value.get("body")
        return body if isinstance(body, dict) else {}


@dataclass
class Survey:
    count: int = 0
    digest: str = ""  # Of the values, so it is the same however a file is saved.
    has_plain: bool = False
    models: set[str | None] = field(default_factory=set)  # None stands for any.


def read_entries(file: InputFile) -> Iterator[Entry]:
    for number, (line, text) in enumerate(file.pieces(), 1):
        yield _entry(file, number, line, text)


def survey(file: InputFile) -> Survey:
    """Reads the whole file, and refuses one that is no file of requests at all."""
    found, digest, first_fault = Survey(), hashlib.sha256(), ""
    for entry in read_entries(file):
        found.count = entry.number
        if entry.fault is not None:
            first_fault = first_fault or f"line {entry.line}: {entry.fault.message}"
            digest.update(b"!%s\n" % wire.dumps(entry.text.strip()).encode())
            continue
        digest.update(b"%s\n" % wire.dumps(entry.value).encode())
        found.has_plain |= entry.is_plain
        model = entry.body.get("model")
        is_named = model and isinstance(model, str) and len(found.models) < _MAX_MODELS
        found.models.add(model if is_named else None)
    if not found.count:
        raise JobError(f"{file.path} holds no requests")
    if not found.models:
        hint = "" if file.is_text else "; for one prompt a line, pass --input-format text"
        raise JobError(f"no line of {file.path} is a request; {first_fault}{hint}")
    found.digest = digest.hexdigest()
    return found


def _entry(file: InputFile, number: int, line: int, text: str) -> Entry:
    if len(text) > MAX_CHARACTERS:
        problem = f"the line is longer than the limit of {MAX_CHARACTERS} characters"
        return Entry(number, line, "", fault=Fault("line_too_long", problem))
    value, fault = _parse(file, text)
    given = value.get("custom_id") if isinstance(value, dict) else None
    if given is None:
        return Entry(number, line, text, value, None if value is None else f"line-{number}", fault)
    try:
        custom_id = given if type(given) is int else checks.text(given)
    except Invalid as problem:
        fault = fault or Fault("invalid_custom_id", f"custom_id {problem}")
        return Entry(number, line, text, value, None, fault)
    return Entry(number, line, text, value, custom_id, fault)


def _parse(file: InputFile, text: str) -> tuple[Any, Fault | None]:
    if UNDECODABLE in text:
        encoding = file.encoding.removesuffix("-sig").upper()
        fault = Fault("invalid_encoding", f"the line is not {encoding}; save the file as UTF-8")
        return text if file.is_text else _salvage(text), fault
    if file.is_text:
        return text.rstrip(" \t"), None  # No editor shows it, and it would change the reply.
    try:
        value = wire.parse(text.encode(), "the line")
    except ApiError as error:
        problem = str(error).replace(": line 1 column", ": column")
        return _salvage(text), Fault("invalid_json_line", problem)
    if not isinstance(value, str | list | dict):
        problem = f"a request must be a string, an array or an object, not {show(value)}"
        return None, Fault("invalid_request", problem)
    return value, None


def _salvage(text: str) -> Any:
    """A line that is refused for what it holds may still tell its id."""
    with contextlib.suppress(ValueError, RecursionError):
        try:
            return json_stream.loads(text, strict=False)
        except json_stream.TooManyNodes:
            found = _LEADING_ID.match(text)
            return found and json_stream.loads(found[0] + "}", strict=False)
    return None
