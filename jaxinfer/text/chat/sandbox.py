"""Runs chat templates in the Jinja dialect of the hub, with limits on time and size.

Jinja's own sandbox keeps a template away from Python's internals, but lets it loop for ever or
build a string of any length. Here the clock is read at each turn of a loop and at each call, and
the size of a result is estimated before it is made.
"""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn, TypeVar

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from jaxinfer.checks import one_line
from jaxinfer.errors import RequestError
from jaxinfer.text.chat.messages import LimitError

MAX_PROCESSOR_SECONDS = 5.0
MAX_SECONDS = 10.0  # Threads share the interpreter, so many slow renderings would each take long.
MAX_LENGTH = 1 << 25  # Characters: twice the largest request.
_SLICE_SECONDS = 0.005  # Python's own interval between switches of thread.
_MAX_PAUSE_SECONDS = 0.5
_MAX_INTEGER_BITS = 1 << 14
_PASSES = 4  # A text is written again by each macro that it passes through.
_ITEM = 8  # What an item of a list counts for, besides its own size.

# Filters that neither print nor copy their operand, which they may be given again and again.
_CHEAP_FILTERS = {"count", "d", "default", "first", "items", "last", "length", "reverse"}
_CHEAP_FILTERS |= {"reject", "rejectattr", "select", "selectattr"}
_PADDING = {"batch", "center", "ljust", "rjust", "round", "slice", "to_bytes", "zfill"}
_TEXT, _CONTAINER = (str, bytes), (dict, list, tuple, range, MappingView)
_FORMAT_FIELD = re.compile(r"%(?:\([^)]*\))?[-+ #*.\d]*|\{[^}]*")
_T = TypeVar("_T")


@dataclass(eq=False)
class _Usage:
    """What the rendering on this thread has used."""

    started: float = field(default_factory=time.monotonic)
    processor_started: float = field(default_factory=time.thread_time)
    checked: float = field(default_factory=time.monotonic)
    processor_seconds: float = 0.0  # As of `checked`.
    kept: int = 0  # The size of all that it has written out, or put in lists and mappings.


_usage: ContextVar[_Usage] = ContextVar("usage")
_slow: set[_Usage] = set()  # The renderings, on any thread, that have outlasted a slice.


def parse(source: str) -> nodes.Template:
    with limited():
        return _Environment().parse(source)


def compile_template(source: str) -> jinja2.Template:
    with limited():  # Jinja works out constant expressions as it compiles.
        environment = _Environment()
        tree = _AddChecks().visit(environment.parse(source))
        return environment.from_string(tree.set_environment(environment))


def run(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    with limited():
        return template.render(variables)


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """Starts the clock, and turns any failure into a `RequestError`."""
    _usage.set(usage := _Usage())
    try:
        yield
    except LimitError:
        raise
    except jinja2.TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {one_line(error.message)}"
        raise RequestError(f"this model's chat template is broken at {problem}") from None
    except Exception as error:  # A template is a program, and can raise anything.
        raise RequestError(f"the chat template refused these messages: {one_line(error)}") from None
    finally:
        _slow.discard(usage)


def _check_time() -> None:
    """Also pauses, so that all slow renderings together take only one thread's share of the GIL.

    Otherwise the engine and the event loop would wait for each of them at every system call.
    """
    usage, now = _usage.get(), time.monotonic()
    if now - usage.checked < _SLICE_SECONDS:
        return
    elapsed, used = now - usage.started, time.thread_time() - usage.processor_started
    if elapsed > MAX_SECONDS or used > MAX_PROCESSOR_SECONDS:
        raise LimitError(f"the chat template was stopped after running for {elapsed:.0f} s")
    _slow.add(usage)
    if others := len(_slow) - 1:
        time.sleep(min(others * (used - usage.processor_seconds), _MAX_PAUSE_SECONDS))
    usage.checked, usage.processor_seconds = time.monotonic(), used


def _check_size(size: int) -> None:
    _check_time()
    if size > MAX_LENGTH:
        raise LimitError(
            f"the chat template was stopped for making more than {MAX_LENGTH} characters"
        )


def _size(value: object) -> int:
    """Roughly the characters that `value` prints as. Raises once they pass the limit."""
    if isinstance(value, _TEXT):
        return len(value)
    size, waiting = 0, [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, _TEXT):
            size += len(item)
        elif isinstance(item, jinja2.utils.Namespace):
            waiting.append(item._Namespace__attrs)
        elif isinstance(item, _CONTAINER):
            size += _ITEM * len(item)
            _check_size(size)
            waiting += [*item, *item.values()] if isinstance(item, dict) else item  # type: ignore[arg-type]
    _check_size(size)
    return size


def _check_call(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuses a filter or method whose result could be far larger than its operands."""
    size = _size(subject)
    widest = max((abs(a) if isinstance(a, int) else _size(a) for a in arguments), default=0)
    if name in _PADDING:
        size += widest
    elif name == "replace" and len(arguments) > 1:
        count = size if isinstance(subject, bytes) else str(subject).count(str(arguments[0]))
        size += count * _size(arguments[1])
    elif name in ("indent", "expandtabs"):
        size += (1 + sum(map(str(subject).count, "\n\t"))) * widest
    elif name in ("join", "translate", "wordwrap"):
        size += len(subject) * widest
    elif name in ("format", "format_map"):
        fields = _FORMAT_FIELD.findall(str(subject))
        if not any("*" in each or "{" in each[1:] for each in fields):  # No argument is a width.
            widest = max(map(_size, arguments), default=0)
        size += len(fields) * widest + sum(map(int, re.findall(r"\d+", " ".join(fields))))
    _check_size(size)


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes its context first.

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        subject, *arguments = args[skipped:]
        if isinstance(subject, Iterator):
            subject = _gather(subject)
        _check_call(name, subject, [*arguments, *kwargs.values()])
        return function(*args[:skipped], subject, *arguments, **kwargs)

    return checked


def _gather(items: Iterable[_T]) -> list[_T]:
    gathered, size = [], 0
    for item in items:
        size += _ITEM + _size(item)
        _check_size(size)
        gathered.append(item)
    return gathered


def _timed(items: Iterable[_T]) -> Iterator[_T]:
    for item in items:
        _check_time()
        yield item


def _kept(value: _T) -> _T:
    usage, size = _usage.get(), _size(value)
    usage.kept += size
    _check_size(max(size, usage.kept // _PASSES))
    return value


def _concat(*parts: object) -> str:
    _check_size(sum(map(_size, parts)))
    return "".join(map(str, parts))


class _AddChecks(jinja2.visitor.NodeTransformer):
    """Sends loops, `~` and literals through filters, since the sandbox has no hook for them."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_timed")
        elif isinstance(node, nodes.Concat):
            return _filtered(node.nodes[0], "_concat", *node.nodes[1:])
        elif isinstance(node, nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _filtered(node, "_kept")
        return node


def _filtered(node: nodes.Node, name: str, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [*arguments], [], None, None, lineno=node.lineno)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        self.filters["tojson"] = _tojson
        for name in self.filters.keys() - _CHEAP_FILTERS:
            self.filters[name] = _checked_filter(name, self.filters[name])
        self.filters["_timed"] = jinja2.pass_context(lambda _, items: _timed(items))
        self.filters |= {"_kept": _kept, "_concat": _concat}
        self.finalize = _kept

    @staticmethod
    def concat(parts: Iterable[str]) -> str:  # type: ignore[override]
        """Joins the output of a template, macro or block."""
        gathered, size = [], 0
        for part in parts:
            size += len(part) + 1
            if size > MAX_LENGTH:
                _check_size(size)
            gathered.append(part)
        return "".join(gathered)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **kw: Any) -> Any:  # type: ignore[override]
        _check_time()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        subject = getattr(method, "__self__", None)
        if isinstance(subject, (str, bytes, int)):
            if method.__name__ == "join" and len(args) == 1:
                args = (_gather(args[0]),)
                _check_call("join", args[0], [subject])
            else:
                _check_call(method.__name__, subject, [*args, *kw.values()])
        elif function is dict or function is jinja2.utils.Namespace:
            _kept([args, kw])
        return super().call(context, function, *args, **kw)

    def call_binop(
        self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any
    ) -> Any:
        if operator == "+" and isinstance(left, _TEXT) and isinstance(right, _TEXT):
            _check_size(len(left) + len(right))
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if bits + right.bit_length() > _MAX_INTEGER_BITS:
                raise LimitError("the chat template was stopped for making a huge integer")
        elif operator == "+" and isinstance(left, _CONTAINER) and isinstance(right, _CONTAINER):
            _kept(min(left, right, key=len))  # Templates grow long lists one message at a time.
        elif operator == "*" and isinstance(right, int):
            _check_size(_size(left) * right)
        elif operator == "*" and isinstance(left, int):
            _check_size(_size(right) * left)
        elif operator == "%":
            _check_call("format", left, right if isinstance(right, tuple) else [right])
        return super().call_binop(context, operator, left, right)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012  (the base class declares it this way)

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and separators is None:
        return encoder.encode(value)
    _check_size(indent if isinstance(indent, int) else 0)
    return _Environment.concat(_timed(encoder.iterencode(value)))
