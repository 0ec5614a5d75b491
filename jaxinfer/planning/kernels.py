"""Which of a model's ops run their kernels on a device, and why the others do not."""

import functools
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax

import pallas_kernels as ops
from jaxinfer.errors import OptionError
from jaxinfer.layers.shapes import MoeShape
from jaxinfer.options import Options
from jaxinfer.planning.cards import Card
from jaxinfer.planning.device import Device
from jaxinfer.planning.stored import StoredModel
from jaxinfer.weights.layout import outline
from pallas_kernels.native.library import library
from pallas_kernels.target import OLDEST_JAX

_UNUSED = "this machine's GPU is UNUSED: install jaxinfer[cuda] on Python 3.12 or newer"


@dataclass(frozen=True)
class Kernels:
    target: ops.Target
    portable_because: str | None = None  # Set if no op at all runs its GPU kernel.
    # Otherwise, the ops that run their references.
    fallbacks: tuple[ops.Choice, ...] = ()
    # Those that cannot break exactness: `post`, and a drafter's or a tower's, which are named so.
    other_fallbacks: tuple[ops.Choice, ...] = ()
    not_native: tuple[str, ...] = ()  # The slow ops that a CPU's native library lacks.
    lacks_library: bool = False  # Whether that library would run, if it were there and loaded.

    @property
    def name(self) -> str:
        """Batch jobs store this. A drafter cannot change a result, so its ops do not count."""
        if self.target.native:
            return "native"
        if self.portable_because:
            return "portable"
        return "mixed" if self.fallbacks else "pallas"

    @property
    def runs_references(self) -> bool:
        return bool(self.portable_because or self.fallbacks or self.other_fallbacks)

    @property
    def reasons(self) -> str:
        """Why any reference runs. Ops that fall back for one reason are named together."""
        groups: dict[str | None, list[str]] = {}
        for op, reason, _ in (*self.fallbacks, *self.other_fallbacks):
            groups.setdefault(reason, []).append(op)
        named = (f"{' and '.join(names)} ({reason})" for reason, names in groups.items())
        return self.portable_because or ", ".join(named)

    def __str__(self) -> str:
        if self.target.native:
            about = ": ".join(filter(None, (library().instructions, library().problem)))
            unused = f", and {_UNUSED}" if self.portable_because == _UNUSED else ""
            lacking = f", except {' and '.join(self.not_native)}" if self.not_native else ""
            return f"native CPU kernels ({about}){lacking}{unused}"
        if self.portable_because:
            return f"portable path ({self.reasons})"
        return f"Pallas kernels, except {self.reasons}" if self.reasons else "Pallas kernels"


def choose_kernels(model: StoredModel, options: Options, device: Device) -> Kernels:
    """Under `kernels="pallas"`, refuses if any op would run its reference."""
    target = device.target
    if isinstance(device.handle, Card) and not target.architecture:
        target = ops.HOPPER  # Only the card's size was given.
    if reason := portable_because(target, options, device):
        kernels = Kernels(target.without_kernels(), reason)
    else:
        blocks = model.config.blocks
        mixers = outline(model.config, model.drafter, device.split).mixers
        common = [ops.choose_matmul(target), ops.choose_add_norm(target), ops.choose_sample(target)]
        common.append(ops.choose_logprobs(target))
        if any(isinstance(block.mlp, MoeShape) for block in blocks):
            common.append(ops.choose_route(target))
        own = _fallbacks([*common, *_choices(mixers[: len(blocks)], target)])
        drafters = _fallbacks(_choices(mixers[len(blocks) :], target))
        others = [one._replace(op=f"the drafter's {one.op}") for one in drafters if one not in own]
        if tower := model.config.tower:
            choice = ops.choose_segment_attention(target, tower.head_dim)
            others.append(choice._replace(op=f"the tower's {choice.op}"))
        kernels = Kernels(target, None, own, _fallbacks([*others, ops.choose_post(target)]))
    if options.kernels == "pallas" and kernels.runs_references:
        raise OptionError(f"kernels='pallas' cannot run: {kernels.reasons}")
    if device.is_cpu and options.kernels == "auto":
        return _on_a_cpu(kernels, model, options, device)
    return kernels


def _on_a_cpu(portable: Kernels, model: StoredModel, options: Options, device: Device) -> Kernels:
    if options.dtype != "bfloat16":
        reason = f"the native library computes in bfloat16, not {options.dtype}"
    elif options.activations == "fp8":
        reason = "the native library has no FP8 activations"
    elif identity := library().identity:
        target = replace(portable.target, native=identity)
        mixers = outline(model.config, None, device.split).mixers
        lacking = [choice.op for choice in _choices(mixers, target) if not choice.native]
        pool = options.kv_dtype or model.kv_dtype
        if pool in ops.KV_FORMATS and not model.kv_format_error(pool, device.split):
            lacking = [f"attention over {pool}"]
        return replace(portable, target=target, not_native=tuple(dict.fromkeys(lacking)))
    else:
        reason = f"slower, since {library().problem}"
        portable = replace(portable, lacks_library=True)
    if portable.portable_because == _UNUSED:
        reason = f"{_UNUSED}; {reason}"
    return replace(portable, portable_because=reason)


def _choices(mixers: Iterable[Any], target: ops.Target) -> list[ops.Choice]:
    """Some entries are None, and some of a drafter's only hold state."""
    layers = (mixer for mixer in mixers if hasattr(mixer, "choices"))
    return [choice for layer in layers for choice in layer.choices(target)]


def _fallbacks(choices: Iterable[ops.Choice]) -> tuple[ops.Choice, ...]:
    return tuple(choice for choice in dict.fromkeys(choices) if not choice.kernel)


def portable_because(target: ops.Target, options: Options, device: Device) -> str | None:
    if options.kernels == "portable":
        return "as asked"
    if device.is_cpu and not jax.config.values["jax_platforms"] and _has_nvidia_gpu():
        return _UNUSED
    if not target.has_kernels:
        return f"the kernels need an NVIDIA GPU from Ampere on, and this is {device.kind}"
    if not isinstance(device.handle, Card) and jax.__version_info__ < OLDEST_JAX:
        return f"the kernels need jax 0.11.2 or newer (Python 3.12), and this is {jax.__version__}"
    if options.dtype != "bfloat16":
        return f"the kernels compute in bfloat16, not {options.dtype}"
    return None


@functools.cache
def _has_nvidia_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU " in subprocess.run([tool, "-L"], capture_output=True).stdout
