"""Times one rank's work of a mesh on the one device that is here, and projects the mesh's speed.

    python -m benchmarks.mesh_shard qwen3-32b-tp4 --tp 1 2 4 8

The rank has its real shapes and runs through the whole engine, on random weights. It exchanges
nothing, so its tokens mean nothing, and the exchanges' time is ASSUMED: `--latency-us` each, and
their bytes at `--link-gb-s`.
"""

import argparse
import contextlib
import dataclasses
import statistics
from unittest import mock

from jaxinfer.layers.split import ONE
from jaxinfer.mesh_shape import MeshShape
from jaxinfer.models.config import ModelConfig
from jaxinfer.planning import plan
from jaxinfer.planning.device import Device
from jaxinfer.service import Service
from jaxinfer.weights.mesh import AnyMesh, mesh_of
from serve.cli.measure import Workload, rates

_PROMPT_TOKENS, _OUTPUT_TOKENS = 128, 128
_SAMPLER_EXCHANGES = 20  # With top-k and top-p: eight for each search, and four others.


@dataclasses.dataclass(frozen=True)
class _FirstRank(Device):
    def mesh(self, replica: int) -> AnyMesh:
        return mesh_of(ONE, [self.handle])


def as_first_rank() -> contextlib.AbstractContextManager[object]:
    def on_mesh(device: Device, mesh: str, _: ModelConfig) -> Device:
        return _FirstRank(**vars(device) | {"shape": MeshShape.parse(mesh)})

    return mock.patch.object(plan, "on_mesh", on_mesh)


def options_for(tp: int, streams: list[int]) -> dict[str, object]:
    sizes = {"max_batch": max(streams), "max_context": 2 * (_PROMPT_TOKENS + _OUTPUT_TOKENS)}
    return sizes | {"mesh": f"tp={tp}", "spec": "off", "prefix_cache": False}


def exchange_ms(config: ModelConfig, tp: int, streams: int, args: argparse.Namespace) -> float:
    """Each sum brings every other rank's float32 rows, padded to eights."""
    sums = 1 + sum(bool(block.mixer) + bool(block.mlp) for block in config.blocks)
    received = (tp - 1) * -(-streams // 8) * 8 * config.hidden_size * 4
    waits = (sums + _SAMPLER_EXCHANGES + 1) * args.latency_us / 1e3
    return 0.0 if tp == 1 else waits + sums * received / args.link_gb_s / 1e6


def measure(service: Service, tp: int, args: argparse.Namespace) -> None:
    workload = Workload(service, service.defaults, 0)
    config, info = service.runner.plan.sizing.model.config, service.info()
    for streams in args.streams:
        workload.run(streams, _PROMPT_TOKENS, 4)
        runs = [workload.run(streams, _PROMPT_TOKENS, _OUTPUT_TOKENS) for _ in range(3)]
        own = statistics.median(rates(run, 0, 0).step_ms or 0 for run in runs)
        added = exchange_ms(config, tp, streams, args)
        print(
            f"tp={tp}, {info['weight_bytes'] / 2**30:.2f} GiB, {streams} streams: {own:.2f} ms "
            f"measured + {added:.2f} assumed; PROJECTED {1e3 * streams / (own + added):.0f} tok/s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--latency-us", type=float, default=10)
    parser.add_argument("--link-gb-s", type=float, default=300)
    args = parser.parse_args()
    for tp in args.tp:
        with as_first_rank():
            options = options_for(tp, args.streams)
            service = Service.open(args.model, options, random_weights=True, progress=False)
        with contextlib.closing(service):
            measure(service, tp, args)


if __name__ == "__main__":
    main()
