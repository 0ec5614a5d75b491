"""Writes what a request asks of its reply as a grammar for llguidance, in its dialect of Lark."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from jaxinfer.checks import show
from jaxinfer.errors import RequestError
from jaxinfer.params import SamplingParams, constraints_of
from jaxinfer.text.chat.calls import END_OF_VALUE
from jaxinfer.text.chat.format import ARGS, CALL_ID, CALL_MARKERS, TOOL_CALL, CallForm
from jaxinfer.text.chat.parameters import ANNOTATIONS, DEFINITIONS, FORMATS, Schema, parameter
from jaxinfer.text.chat.tools import Tools

MAX_RULES_LENGTH = 1 << 22  # In the XML form, each parameter may repeat its tool's definitions.

# Given room for white space, a model that is not allowed what it wants writes nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_XML_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", *DEFINITIONS}
_ANY = "/(?s:.*)/"
_VALUE_END = json.dumps(f"\n{END_OF_VALUE}\n")
_XML_RULES = (
    f"STRING: ({_ANY} & ~({_ANY} {json.dumps(END_OF_VALUE)} {_ANY})) {_VALUE_END}",
    r"KEY: /<parameter=[^>\n]+>\n/",
)


class Grammar(NamedTuple):
    """At least one of `answer` and `calls` is set. With both, a reply is one or the other."""

    name: str  # For errors.
    answer: str | None  # Lark or GBNF.
    calls: str | None
    trigger: int | None = None  # If set, the reply is free until this token, which `calls` begins.


def grammar_for(
    params: SamplingParams, tools: Tools | None, form: CallForm | None, tokens: Mapping[str, int]
) -> Grammar | None:
    """`form` is None if no call may be made. `tokens` has the ids of the markers that are one."""
    name, answer = next(iter(constraints_of(params)), ""), _answer(params)
    if tools is None or form is None:
        return None if answer is None else Grammar(name, answer, None)
    if tools.required:
        return Grammar("tools", None, _calls(tools, form, tokens))
    if answer is not None:
        return Grammar(f"{name} with tools", answer, _calls(tools, form, tokens))
    if tools.parallel and not any(function.get("strict") for function in tools.allowed.values()):
        return None
    trigger = tokens.get(CALL_MARKERS[form][0])
    return Grammar("tools", None, _calls(tools, form, tokens, after_text=trigger is None), trigger)


def _answer(params: SamplingParams) -> str | None:
    if isinstance(params.json_schema, Mapping):
        return f"start: {_json(params.json_schema)}"
    if params.regex is not None:
        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:  # llguidance would drop it.
            raise RequestError("regex ends with a backslash that escapes nothing")
        return f"start: /{regex_to_lark(params.regex, 'dw')}/" if params.regex else 'start: ""'
    return params.grammar


def _json(schema: object) -> str:
    if not isinstance(schema, Mapping):
        schema = {"allOf": [schema]}
    if "x-guidance" in schema:  # It can turn off the checks that make the schema a promise.
        raise RequestError("the schema keyword x-guidance is not supported")
    return f"%json {json.dumps({**_without_unknown_formats(schema), 'x-guidance': _LAYOUT})}"


def _without_unknown_formats(schema: Any) -> Any:
    """Looks under unknown keywords too, since a reference may point there."""
    if isinstance(schema, list):
        return [_without_unknown_formats(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in ("const", "enum"):
            kept[key] = value
        elif key in _BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: _without_unknown_formats(each) for name, each in value.items()}
        elif key != "format" or not isinstance(value, str) or value in FORMATS:
            kept[key] = _without_unknown_formats(value)
    return kept


def _calls(
    tools: Tools, form: CallForm, tokens: Mapping[str, int], *, after_text: bool = False
) -> str:
    def mark(marker: str) -> str:
        return f"<[{tokens[marker]}]>" if marker in tokens else json.dumps(marker)

    opening, more = mark(CALL_MARKERS[form][0]), "*" if tools.parallel and not tools.named else ""
    if form == "mistral":
        body = f"call ({opening} call)*" if more else "call"
    elif form == "mistral-list":
        body = '"[" call (", " call)* "]"' if more else '"[" call "]"'
    else:
        one = rf'"\n" call "\n" {mark(TOOL_CALL.close)}'
        body = rf'{one} ("\n" {opening} {one})* "\n"?' if more else rf'{one} "\n"?'
    rules = [f"start: {opening} {body}"]
    if after_text:
        rules = [f"start: TEXT | text {body}", f"text[lazy]: TEXT {opening}", f"TEXT: {_ANY}"]
    rules.append("call: " + " | ".join(f"call{index}" for index in range(len(tools.allowed))))
    rules += _XML_RULES if form == "xml" else [f"object: {_json({'type': 'object'})}"]
    call_id = f"({mark(CALL_ID)} /[a-zA-Z0-9]{{9}}/)? " if CALL_ID in tokens else ""
    length = 0
    for index, function in enumerate(tools.allowed.values()):
        pieces = [f"call{index}:"]
        for piece in _call(function, form, call_id + mark(ARGS)):
            if (length := length + len(piece)) > MAX_RULES_LENGTH:
                raise RequestError(f"tools make a grammar of over {MAX_RULES_LENGTH} characters")
            pieces.append(piece)
        rules.append(" ".join(pieces))
    return "\n".join(rules)


def _call(function: Mapping[str, Any], form: CallForm, before_arguments: str) -> Iterator[str]:
    name, strict = function["name"], function.get("strict")
    schema = function.get("parameters") or {"additionalProperties": False}
    if strict and schema.get("type", "object") != "object":
        raise RequestError(f"tools: the parameters of {show(name)} must have type 'object'")
    if form == "xml":
        yield _literal(f"<function={name}>\n")
        yield from _xml_parameters(name, schema) if strict else ["(KEY STRING)*"]
        yield '"</function>"'
        return
    arguments = _json({**schema, "type": "object"}) if strict else "object"
    if form == "mistral":
        yield f"{_literal(name)} {before_arguments} {arguments}"
    else:
        yield _literal(f'{{"name": "{name}", "arguments": ') + f' {arguments} "}}"'


def _xml_parameters(name: str, schema: Schema) -> Iterator[str]:
    def refuse(what: str) -> RequestError:
        return RequestError(f"tools: this model's calls cannot hold strict {show(name)} to {what}")

    properties, required = schema.get("properties", {}), schema.get("required", [])
    if others := sorted(schema.keys() - _XML_KEYWORDS - ANNOTATIONS):
        raise refuse(f"the keyword {show(others[0])} beside its properties")
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise refuse("malformed properties or required")
    if not (needed := set(map(str, required))) <= properties.keys():
        raise refuse("required names that are not among its properties")
    for key, own in properties.items():
        if not re.fullmatch(r"[^>\n]+", key):
            raise refuse(f"the property name {show(key)}")
        whole = _literal(f"<parameter={key}>\n") + f" {_xml_value(own, schema)}"
        yield whole if key in needed else f"({whole})?"


def _xml_value(schema: object, root: Schema) -> str:
    kind = parameter(schema, root)
    if kind.bare and kind.strings is None:
        return "STRING"
    if kind.bare:
        texts = [*(kind.strings or ()), *(["null"] if "null" in kind.types else [])]
        if any(END_OF_VALUE in text for text in texts):
            raise RequestError(f"tools: this model's calls cannot hold {END_OF_VALUE} in an enum")
        return "(" + " | ".join(_literal(f"{text}\n{END_OF_VALUE}\n") for text in texts) + ")"
    if isinstance(schema, Mapping) and '"$ref"' in json.dumps(schema):
        schema = {**schema, **{key: root[key] for key in DEFINITIONS if key in root}}
        # Any other reference would now point into the parameter, and not into the tool.
        if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
            raise RequestError("tools: this model's calls support $ref only into $defs")
    return f"{_json(schema)} {_VALUE_END}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
