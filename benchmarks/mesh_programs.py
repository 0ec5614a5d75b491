"""What crosses between devices in a mesh's steps, read from their compiled programs.

    JAX_NUM_CPU_DEVICES=4 python -m benchmarks.mesh_programs qwen3-32b-tp4
    JAX_NUM_CPU_DEVICES=8 python -m benchmarks.mesh_programs qwen3-32b-tp4 --mesh tp=8 --lower cuda

It needs no weights. With `--lower`, the steps are only lowered for that platform.
"""

import argparse
import dataclasses
import math
import re
from collections import Counter
from contextlib import AbstractContextManager
from typing import NamedTuple
from unittest import mock

import jax

from compile_cache import Program
from jaxinfer.planning import plan
from jaxinfer.planning.device import Device, named_device
from jaxinfer.planning.plan import Plan
from jaxinfer.service import plan_model

_EXCHANGE = re.compile(
    r"= (\(.*?\)|\S+) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)"
    r"(?:-start)?\("
)


class Exchange(NamedTuple):
    kind: str
    shapes: tuple[str, ...]  # Of its results.
    values: int


@dataclasses.dataclass(frozen=True)
class _Pretend(Device):
    """Sized as a card, and placed on this machine's virtual devices."""

    def mesh(self, replica: int) -> jax.sharding.Mesh:
        here = tuple(jax.devices())
        return Device(here[0], 0, 0, shape=self.shape, everyone=here).mesh(replica)


def as_h100() -> AbstractContextManager[object]:
    """Plans made inside are an H100's, and their programs can be lowered here."""
    card = _Pretend(**vars(named_device("h100", None)))
    return mock.patch.object(plan, "find_device", lambda _: card)


def plan_as_h100(model: str, options: dict[str, object]) -> Plan:
    with as_h100():
        return plan_model(model, options, random_weights=True).plan


def steps_of(planned: Plan) -> list[Program]:
    """The widest decode, and the widest prefill."""
    catalog = planned.catalog
    names = (
        catalog.decode_name(*catalog.shapes[-1]),
        catalog.prefill_name(catalog.prefill_buckets[-1]),
    )
    return [catalog.serving[name] for name in names]


def exchanges(compiled: jax.stages.Compiled) -> list[Exchange]:
    found = []
    for result, kind in _EXCHANGE.findall(compiled.as_text() or ""):
        shapes = tuple(re.findall(r"\w+\[[\d,]*\]", result))
        sizes = (map(int, re.findall(r"\d+", shape.partition("[")[2])) for shape in shapes)
        found.append(Exchange(kind, shapes, sum(map(math.prod, sizes))))
    return found


def weight_bytes(program: Program, compiled: jax.stages.Compiled) -> int:
    """What the program takes as weights on one device."""
    pairs = zip(program.args[0], compiled.input_shardings[0][0], strict=True)
    return sum(math.prod(s.shard_shape(x.shape)) * x.dtype.itemsize for x, s in pairs)


def lowered_for(program: Program, platform: str) -> str:
    traced = jax.jit(program.fn, donate_argnums=program.donate_argnums).trace(*program.args)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--mesh")
    parser.add_argument("--k", type=int)
    parser.add_argument("--lower", choices=["cuda", "tpu"])
    args = parser.parse_args()
    options = {key: value for key in ("mesh", "k") if (value := getattr(args, key))}
    options["kernels"] = "pallas" if args.lower == "cuda" else "portable"
    planned = plan_as_h100(args.model, options)
    alone = plan_as_h100(args.model, options | {"mesh": "tp=1"}).info()["weight_bytes"]
    print(planned.summary())
    for program in steps_of(planned):
        if args.lower:
            kernels = lowered_for(program, args.lower).count("@mosaic_gpu")
            print(f"{program.name}: lowers for {args.lower}, with {kernels} distinct kernel calls")
            continue
        compiled = program.lower().compile(dict(program.compiler_options))
        own = weight_bytes(program, compiled)
        print(f"{program.name}: {own:,} bytes of weights a device, {own / alone:.4f} of one alone")
        for (kind, shapes, _), count in Counter(exchanges(compiled)).most_common():
            print(f"{count:6} {kind} {' '.join(shapes[:4])}")


if __name__ == "__main__":
    main()
