"""What a parameter's text means in an XML tool call, where strings have no quotes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

Schema = Mapping[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
)
DEFINITIONS = ("$defs", "definitions")
# Those that llguidance enforces. It refuses the others, which JSON Schema makes annotations.
FORMATS = (
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)

_MOST_BRANCHES = 64  # It also ends a circle of references.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Some templates write these.
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}


class Parameter(NamedTuple):
    types: frozenset[str]  # Empty if the schema does not say.
    # Whether the schema says no more than: any string or some strings, and perhaps null.
    bare: bool
    strings: tuple[str, ...] | None  # For a bare one, those that are allowed. None allows all.


def parameter(schema: object, root: Schema) -> Parameter:
    types: set[str] = set()
    strings: list[str] | None = []
    bare = True
    for branch in _branches(schema, root):
        if branch is None:
            return Parameter(frozenset(), False, None)
        values = [branch["const"]] if "const" in branch else branch.get("enum")
        named = branch.get("type", [])
        own = {str(name) for name in (named if isinstance(named, list) else [named])}
        if isinstance(values, list):
            listed = {_TYPES[type(value)] for value in values}
            bare = bare and (not own or listed <= own)
            own = listed
        if not own:
            return Parameter(frozenset(), False, None)
        types |= {"number" if name == "integer" else name for name in own}
        rules = branch.keys() - ANNOTATIONS - {"type", "format"}
        bare = bare and len(rules) == isinstance(values, list)
        bare = bare and branch.get("format") not in FORMATS
        if strings is not None and "string" in own:
            listing = isinstance(values, list)
            strings = strings + [v for v in values or () if isinstance(v, str)] if listing else None
    bare = bare and "string" in types and types <= {"string", "null"}
    return Parameter(frozenset(types), bare, None if strings is None else tuple(strings))


def _branches(schema: object, root: Schema) -> Iterator[Schema | None]:
    """The alternatives of a schema. None is one that cannot be told."""
    pending, siblings = [schema], dict[str, Any]()
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return
        branch = pending.pop()
        if not isinstance(branch, Mapping):
            yield None
            continue
        key = next((k for k in ("$ref", "anyOf", "oneOf", "allOf") if k in branch), None)
        if key is None or "type" in branch:
            yield {**siblings, **branch}
            continue
        inner = [_definition(branch[key], root)] if key == "$ref" else branch[key]
        pending += inner if isinstance(inner, list) else [None]
        if key in ("oneOf", "allOf") or branch.keys() - ANNOTATIONS - {key}:
            siblings[key] = branch[key]  # More is asked than the alternatives say.
    yield None


def _definition(reference: object, root: Schema) -> object:
    match str(reference).split("/"):
        case ["#", place, name] if place in DEFINITIONS and isinstance(root.get(place), Mapping):
            return root[place].get(name)
    return None


def as_json(text: str, types: frozenset[str]) -> str:
    """The JSON value that `text` spells if `types` allows it, and otherwise a string."""
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPES[type(json.loads(source, parse_constant=_not_json))]
    except (ValueError, RecursionError):
        kind = "string"
    if kind != "string" and (kind in types or "string" not in types):
        return source
    return json.dumps(text, ensure_ascii=False)


def _not_json(word: str) -> NoReturn:
    raise ValueError(word)
