"""From a plan to a running service: its weights, its defaults and its engine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from jaxinfer.engine.dispatch import AnyEngine, Dispatcher
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.validation import check_settings
from jaxinfer.errors import OptionError, RequestError
from jaxinfer.options import Options
from jaxinfer.params import SamplingParams, with_defaults
from jaxinfer.service.admin import lifetime
from jaxinfer.startup import planning
from jaxinfer.text.tokenizers.tokenizer import Tokenizer

T = TypeVar("T")


def load(
    service: Callable[..., T],
    planned: planning.ModelPlan,
    defaults: SamplingParams,
    check: Callable[[planning.ModelPlan], None],
    progress: bool,
) -> T:
    defaults = _over(defaults, planned)
    planned = planning.fetch_weights(planned)
    check(planned)
    planning.announce(planned, progress)
    return lifetime.free_on_failure(partial(_load, service, planned, defaults, progress))


def start_engine(
    runners: Sequence[Runner], options: Options, tokenizer: Tokenizer | None
) -> AnyEngine:
    cached, size = options.prefix_cache, options.prefix_cache_bytes
    start = tokenizer.encode("") if tokenizer else ()
    engines = [
        Engine(runner, prefix_cache=cached, prefix_cache_bytes=size, start_ids=start)
        for runner in runners
    ]
    return engines[0] if len(engines) == 1 else Dispatcher(engines, runners[0].limits, cached)


def _load(
    service: Callable[..., T], planned: planning.ModelPlan, defaults: SamplingParams, progress: bool
) -> T:
    runner = planning.load(planned, progress)
    try:
        return service(
            runner,
            planned.tokenizer,
            name=planned.name,
            eos_token_ids=planned.eos_token_ids,
            defaults=defaults,
            options=planned.options,
            info=planned.plan.info(),
            planned=planned,
            vision=planned.vision,
            embedder=planned.embedder,
            hidden_size=planned.config.hidden_size,
            progress=progress,
        )
    except KeyboardInterrupt:  # The engine's thread may have begun, and would keep it for good.
        runner.close()
        raise


def _over(defaults: SamplingParams, planned: planning.ModelPlan) -> SamplingParams:
    try:
        check_settings(defaults, planned.plan.limits.vocab_size)
        return with_defaults(defaults, planned.defaults)
    except RequestError as error:
        raise OptionError(f"defaults: {error}") from None
