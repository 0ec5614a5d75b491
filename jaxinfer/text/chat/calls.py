"""Reads tool calls in each form, from just after the marker that begins them.

Text is forgotten only once it has gone into a call. What is left when a reader returns or raises
`Malformed` goes into the answer, so a broken call loses nothing.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxinfer.text.chat.format import ARGS, CALL_ID, TOOL_CALL, CallForm
from jaxinfer.text.chat.parameters import as_json, parameter
from jaxinfer.text.chat.scanner import SPACES, Reading, Scanner, Sink
from jaxinfer.text.chat.tools import NAME

END_OF_VALUE = "</parameter>"

_NAME_CHARACTERS = re.compile(r"[\w.:/-]*")
_KEY_CHARACTERS = re.compile(r"[^>\n]*")


class Malformed(Exception):
    """The text has ended, or is not what the form has next."""


class CallReader:
    """`begin` gets each call's name, then `arguments` its JSON. `sign` is how a marker appears."""

    def __init__(
        self,
        scanner: Scanner,
        functions: Mapping[str, Mapping[str, Any]],
        sign: Callable[[str], str],
        begin: Sink,
        arguments: Sink,
    ) -> None:
        self._scanner = scanner
        self._functions = functions
        self._sign = sign
        self._on_begin = begin
        self._arguments = arguments

    def read(self, form: CallForm) -> Reading[None]:
        if form in ("hermes", "xml"):
            yield from self._json_call() if form == "hermes" else self._xml_call()
            self._scanner.forget()
            yield from self._expect(self._sign(TOOL_CALL.close))
        elif (yield from self._accept("[")):
            yield from self._json_call()
            while (yield from self._accept(",")):
                yield from self._json_call()
            yield from self._expect("]")
        else:
            yield from self._mistral_call()
        self._scanner.forget()

    def _mistral_call(self) -> Reading[None]:
        name = yield from self._scanner.run(_NAME_CHARACTERS)
        if (yield from self._accept(self._sign(CALL_ID))):
            yield from self._scanner.run(_NAME_CHARACTERS)
        yield from self._expect(self._sign(ARGS))
        yield from self._stream_call(name)

    def _json_call(self) -> Reading[None]:
        """An object with a name and arguments, which stream unless they come first."""
        name, early, streamed = "", "", False
        yield from self._expect("{")
        while True:
            key = yield from self._string()
            yield from self._expect(":")
            if key == "name" and not name:
                name = yield from self._string()
            elif key in ("id", "type"):
                yield from self._string()
            elif key not in ("arguments", "parameters") or early or streamed:
                raise Malformed
            elif name:
                yield from self._stream_call(name)
                streamed = True
            else:
                early = yield from self._whole("{")
            if not (yield from self._accept(",")):
                break
        yield from self._expect("}")
        if not streamed:
            self._begin(name)
            self._arguments(early or "{}")
        self._scanner.forget()

    def _stream_call(self, name: str) -> Reading[None]:
        yield from self._before("{")
        self._begin(name)
        closed = yield from self._scanner.json_value(self._arguments)
        self._scanner.forget()
        if not closed:
            raise Malformed

    def _xml_call(self) -> Reading[None]:
        """The arguments of a call that breaks off stay open, so that nobody takes it for whole."""
        yield from self._expect("<function=")
        name = yield from self._scanner.run(_NAME_CHARACTERS)
        yield from self._expect(">")
        self._begin(name)
        self._arguments("{")
        comma = ""
        while (yield from self._accept("<parameter=")):
            key = yield from self._scanner.run(_KEY_CHARACTERS)
            yield from self._expect(">")
            yield from self._scanner.take("\n")
            self._arguments(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._xml_value(self._functions.get(name, {}), key)
            comma = ", "
        yield from self._expect("</function>")
        self._arguments("}")

    def _xml_value(self, function: Mapping[str, Any], key: str) -> Reading[None]:
        root = function.get("parameters", {})
        properties = root.get("properties")
        kind = parameter(properties.get(key) if isinstance(properties, Mapping) else None, root)
        quoted = function.get("strict") and not kind.bare  # Its grammar then asked for JSON.
        streams = kind.types == {"string"} and not quoted
        ends = ("\n" + END_OF_VALUE,) if quoted else ("\n" + END_OF_VALUE, END_OF_VALUE)
        held: list[str] = []
        if streams:
            self._arguments('"')
        sink = self._escaped if streams else self._arguments if quoted else held.append
        end = yield from self._scanner.until(ends, sink)
        yield from self._scanner.take(end or "")
        self._scanner.forget()
        if end is None:
            self._arguments("".join(held))
            raise Malformed
        if not quoted:
            self._arguments('"' if streams else as_json("".join(held), kind.types))

    def _escaped(self, text: str) -> None:
        self._arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _begin(self, name: str) -> None:
        if not NAME.fullmatch(name):
            raise Malformed
        self._on_begin(name)
        self._scanner.forget()

    def _string(self) -> Reading[str]:
        try:
            return json.loads((yield from self._whole('"')))
        except ValueError:
            raise Malformed from None

    def _whole(self, first: str) -> Reading[str]:
        parts: list[str] = []
        yield from self._before(first)
        if not (yield from self._scanner.json_value(parts.append)):
            raise Malformed
        return "".join(parts)

    def _before(self, character: str) -> Reading[None]:
        yield from self._scanner.run(SPACES)
        if (yield from self._scanner.peek()) != character:
            raise Malformed

    def _accept(self, literal: str) -> Reading[bool]:
        yield from self._scanner.run(SPACES)
        return (yield from self._scanner.take(literal))

    def _expect(self, literal: str) -> Reading[None]:
        if not (yield from self._accept(literal)):
            raise Malformed
