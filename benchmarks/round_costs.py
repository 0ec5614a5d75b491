"""What drafting costs when it gains nothing, against the same model with `spec="off"`.

    python -m benchmarks.round_costs Qwen3.8-27B:Q4_K_M --k 3
    python -m benchmarks.round_costs Qwen3.8-27B:Q4_K_M --streams 1 8 32

With `--k`, a round's time in plain steps. Without, the throughput of `auto`. Weights are random, so
at temperature 0 next to no draft is accepted. The two services take turns, and both must fit.
"""

import argparse
import contextlib
import statistics

from jaxinfer import SamplingParams
from jaxinfer.service import Service
from serve.cli.measure import Rates, Workload, rates

_PROMPT_TOKENS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--spec")
    parser.add_argument("--draft")
    parser.add_argument("--k", type=int)
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    context = 2 * (_PROMPT_TOKENS + args.output_tokens)
    common = {"max_batch": max(args.streams), "max_context": context, "prefix_cache": False}
    drafter = {key: value for key in ("spec", "draft", "k") if (value := getattr(args, key))}
    params = SamplingParams(temperature=args.temperature, top_p=args.top_p, top_k=args.top_k)

    with contextlib.ExitStack() as stack:
        workloads = []
        for options in ({"spec": "off"}, drafter):
            service = Service.open(args.model, common | options, random_weights=True)
            stack.enter_context(contextlib.closing(service))
            service.runner.wait_for_programs()
            workloads.append(Workload(service, params, 0))
        for streams in args.streams:
            for workload in workloads:
                workload.run(streams, _PROMPT_TOKENS, 4)
            pairs = [
                [
                    rates(one.run(streams, _PROMPT_TOKENS, args.output_tokens), 0, 0)
                    for one in workloads
                ]
                for _ in range(args.repeats)
            ]
            print(f"{streams} streams: {describe(pairs, bool(args.k))}", flush=True)


def describe(pairs: list[list[Rates]], rounds: bool) -> str:
    key, unit = ("step_ms", "ms a step") if rounds else ("total_tok_s", "tok/s")
    plain, drafted = ([getattr(pair[side], key) for pair in pairs] for side in (0, 1))
    ratios = sorted(b / a for a, b in zip(plain, drafted, strict=True))
    return (
        f"{statistics.median(drafted):.2f} against {statistics.median(plain):.2f} {unit}; "
        f"ratio {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f}); "
        f"{statistics.mean(pair[1].tokens_a_step for pair in pairs):.3f} tokens a step"
    )


if __name__ == "__main__":
    main()
