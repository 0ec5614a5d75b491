"""The scheduler's totals, which `stats()` gives under these names."""

from dataclasses import dataclass


@dataclass
class Counters:
    jobs: int = 0
    cancelled: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0  # Computed, including any computed again after preemption.
    encoded_tokens: int = 0  # Rows that the vision tower has computed.
    generated_tokens: int = 0
    steps: int = 0  # Decode steps.
    prefill_steps: int = 0
    pixel_waits: int = 0  # Brief ones, when nothing could run until a picture or clip was decoded.
    preemptions: int = 0  # Swaps, replays, and restarts of streams that were still in prefill.
    swaps: int = 0
    replays: int = 0
