"""HTML for notebooks. Every value is escaped here, since a model writes most of them."""

import math
from collections.abc import Iterable, Sequence
from html import escape

_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap"


class Html(str):
    """Text that is already markup."""


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> Html:
    lines = [_row("th", header)] if header else []
    return Html(f"<table>{''.join([*lines, *(_row('td', row) for row in rows)])}</table>")


def shaded(tokens: Sequence[str], logprobs: Sequence[float]) -> Html:
    """The less likely a token, the redder."""
    spans = (
        f'<span title="{logprob:.2f}" style="background:rgba(230,70,50,'
        f'{0.6 * (1 - math.exp(logprob / 4)):.2f})">{_text(token)}</span>'
        for token, logprob in zip(tokens, logprobs, strict=True)
    )
    return Html("".join(spans))


def _row(tag: str, cells: Sequence[object]) -> str:
    inner = (cell if isinstance(cell, Html) else _text(cell) for cell in cells)
    return "<tr>" + "".join(f'<{tag} style="{_CELL}">{one}</{tag}>' for one in inner) + "</tr>"


def _text(value: object) -> str:
    # In an element of its own, a dollar sign cannot pair with another to start MathJax.
    return escape(str(value)).replace("$", "<span>$</span>")
