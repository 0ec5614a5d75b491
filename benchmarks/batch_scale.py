"""Whether a batch job ten times larger takes at most eleven times as long, in flat memory.

    python -m benchmarks.batch_scale [--lines 2000] [--model MODEL] [flags of jaxinfer batch]

Each job is a process of its own, after a small one that fills the compile cache. The default model
is a random Llama of two layers, so the job's own work is a large share of the time. Start-up would
flatter the ratio, so the time from the first record to the last is judged too.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

FACTOR = 10
MOST_TIME = 11.0
MOST_GROWTH_MIB = 16.0

_WORDS = "the of and to in is that for it as with was on be by at this have from or".split()  # noqa: SIM905
# In another process, since a child's peak memory begins at its parent's.
_WRITE_MODEL = "import sys, tests.support.checkpoints as c; c.write_tiny(sys.argv[1], 'llama')"


class Figures(NamedTuple):
    seconds: float
    writing_seconds: float
    cpu_seconds: float
    peak_mib: float


def write_input(path: Path, lines: int) -> None:
    """Conversations with one of sixteen system prompts, in no order."""
    rng = random.Random(0)
    systems = [" ".join(rng.choices(_WORDS, k=24)) for _ in range(16)]
    with path.open("w") as file:
        for index in range(lines):
            messages = [
                {"role": "system", "content": rng.choice(systems)},
                {"role": "user", "content": " ".join(rng.choices(_WORDS, k=6))},
            ]
            body = {"messages": messages, "max_tokens": 4, "ignore_eos": True}
            line = {"custom_id": f"r{index}", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)


def measure(model: str, folder: Path, lines: int, flags: list[str]) -> Figures:
    source, output = folder / f"in-{lines}.jsonl", folder / f"out-{lines}.jsonl"
    write_input(source, lines)
    arguments = ["batch", model, "-i", source, "-o", output, *flags]
    began, first_record = time.time(), None
    with subprocess.Popen([sys.executable, "-m", "serve.cli", *arguments]) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if first_record is None and output.exists() and output.stat().st_size:
                first_record = time.time()
            time.sleep(0.02)
    seconds, (_, status, usage) = time.time() - began, ended
    if status or answered(output) != lines:
        raise SystemExit(f"the job of {lines} lines did not answer each of them once")
    writing = output.stat().st_mtime - (first_record or began)
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Figures(seconds, writing, usage.ru_utime + usage.ru_stime, peak)


def answered(output: Path) -> int:
    """-1 if any is there twice."""
    with output.open() as file:
        ids = [record["custom_id"] for record in map(json.loads, file) if not record["error"]]
    return len(ids) if len(set(ids)) == len(ids) else -1


def report(lines: int, small: Figures, large: Figures) -> bool:
    """Returns whether the targets are met."""
    ratios = Figures(*(more / less for less, more in zip(small, large, strict=True)))
    print(f"{'lines':>8}{'whole s':>10}{'writing s':>11}{'CPU s':>10}{'peak MiB':>10}")
    for label, row in ((f"{lines:,}", small), (f"{lines * FACTOR:,}", large), ("ratio", ratios)):
        print(f"{label:>8}{row[0]:10.2f}{row[1]:11.2f}{row[2]:10.2f}{row[3]:10.2f}")
    growth = large.peak_mib - small.peak_mib
    targets = {
        f"at most {MOST_TIME:g} times as long": ratios.seconds <= MOST_TIME,
        "the same from the first record to the last": ratios.writing_seconds <= MOST_TIME,
        f"at most {MOST_GROWTH_MIB:g} MiB more ({growth:+.1f})": growth <= MOST_GROWTH_MIB,
    }
    for target, met in targets.items():
        print(f"{'meets' if met else 'MISSES'}: {target}")
    return all(targets.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--lines", type=int, default=2000, help="of the smaller job")
    parser.add_argument("--model")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), arguments.model
        if model is None:
            model = str(folder / "model")
            subprocess.run([sys.executable, "-c", _WRITE_MODEL, model], check=True)
        (folder / "warm-up").mkdir()
        measure(model, folder / "warm-up", 8, flags)
        small, large = (measure(model, folder, arguments.lines * n, flags) for n in (1, FACTOR))
    raise SystemExit(0 if report(arguments.lines, small, large) else 1)


if __name__ == "__main__":
    main()
