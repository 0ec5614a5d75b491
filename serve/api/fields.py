"""Reads a request's fields, and refuses by name any that nobody read."""

import difflib
from typing import Any, NoReturn

from jaxinfer.checks import one_line, show
from serve.api.errors import ApiError

MAX_CHILDREN = 1 << 15  # Objects in one array.

Kinds = type | tuple[type, ...]

_KIND_NAMES = {
    bool: "true or false",
    int: "an integer",
    str: "a string",
    list: "an array",
    dict: "an object",
}


class Fields:
    """One JSON object of a request. A null is the same as an absent field."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            message = f"{path or 'the body'} must be an object, not {show(values)}"
            raise ApiError(400, message, param=path or None)
        self.path = path
        self._values = values
        self._read: set[str] = set()
        self._children: list[Fields] = []

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def get(self, name: str, kinds: Kinds = (), default: Any = None) -> Any:
        """Without `kinds`, checking the value is left to whatever takes it."""
        self._read.add(name)
        value = self._values.get(name)
        if value is None:
            return default
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        if kinds and type(value) not in kinds:
            wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
            self.refuse(name, f"must be {wanted}, not {show(value)}")
        return value

    def need(self, name: str, kinds: Kinds = ()) -> Any:
        if name not in self:
            self.refuse(name, "is required")
        return self.get(name, kinds)

    def count(self, name: str, low: int = 0) -> int | None:
        value = self.get(name, int)
        if value is not None and value < low:
            self.refuse(name, f"must be at least {low}, not {value}")
        return value

    def choice(self, name: str, *allowed: object, default: Any = None) -> Any:
        """Also serves for a field that is accepted only where it asks for what happens anyway."""
        value = self.get(name)
        if value is not None and value not in allowed:
            supported = ", ".join(map(show, allowed))
            self.refuse(name, f"is {show(value)}, which is not supported; use {supported}")
        return default if value is None else value

    def kind(self, *allowed: str) -> str:
        """The object's `type`."""
        self.need("type", str)
        return self.choice("type", *allowed)

    def ignore(self, *names: str) -> None:
        """For fields that cannot affect the answer."""
        self._read.update(names)

    def child(self, name: str) -> "Fields":
        """An absent object reads as an empty one."""
        self._children.append(Fields(self.get(name, dict, {}), self._name(name)))
        return self._children[-1]

    def children(self, name: str) -> list["Fields"]:
        items, path = self.get(name, list, []), self._name(name)
        if len(items) > MAX_CHILDREN:
            self.refuse(name, f"has {len(items)} items; the limit is {MAX_CHILDREN}")
        children = [Fields(item, f"{path}[{index}]") for index, item in enumerate(items)]
        self._children += children
        return children

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise ApiError(400, f"{self._name(name)} {problem}", param=self._name(name))

    def finish(self) -> None:
        """Refuses the first field, here or in a child, that was not read."""
        for name, value in self._values.items():
            if value is not None and name not in self._read:
                near = difflib.get_close_matches(name[:100], self._read, n=1, cutoff=0.8)
                hint = f"; did you mean {near[0]}?" if near else ""
                self.refuse(one_line(name[:100]), f"is not supported{hint}")
        for child in self._children:
            child.finish()

    def _name(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name
