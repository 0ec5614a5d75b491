"""Draws the table's one-stream rows: `python -m benchmarks.table.plot table.json speed.svg`."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_BARS = (("value", "jaxinfer", "#2a6fb0", -0.2), ("llama_cpp", "llama.cpp", "#a0a0a0", 0.2))


def main(table: str, picture: str) -> None:
    rows = json.loads(Path(table).read_text())["rows"]
    rows = [row for row in rows if "limit" in row and "llama_cpp" in row]
    if not rows:
        raise SystemExit(f"{table} has no row with both a limit and llama.cpp's figure")
    figure = Figure((7.5, 0.5 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for key, name, colour, shift in _BARS:
        places, shares = zip(
            *((i + shift, 100 * row[key] / row["limit"]) for i, row in enumerate(rows)), strict=True
        )
        bars = axes.barh(places, shares, 0.4, color=colour, label=name)
        axes.bar_label(bars, [f"{row[key]:.0f}" for row in rows], padding=3)
    names = [row["model"] + row["work"].removeprefix("one stream") for row in rows]
    axes.set_yticks(range(len(rows)), names)
    axes.set(xlim=(0, 100), xlabel="One stream's tokens a second, as % of the bandwidth's limit")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("picture")
    main(**vars(parser.parse_args()))
