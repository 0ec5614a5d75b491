"""The option `mesh`: how many devices go along each axis. Imports no JAX."""

import dataclasses
import re
from dataclasses import dataclass

from jaxinfer import checks
from jaxinfer.checks import Invalid, show

_MOST_DEVICES = 4096


@dataclass(frozen=True)
class MeshShape:
    dp: int = 1
    ep: int = 1
    tp: int = 1

    @classmethod
    def parse(cls, value: object) -> "MeshShape":
        sizes: dict[str, int] = {}
        for part in checks.text(value).replace(" ", "").split(","):
            match = re.fullmatch(r"(dp|ep|tp)=([1-9][0-9]{0,8})", part)
            if match is None or match[1] in sizes:
                raise Invalid(
                    f"must give each of dp, ep and tp at most once, as in 'tp=4' or 'dp=2,tp=2', "
                    f"not {show(value)}"
                )
            sizes[match[1]] = int(match[2])
        if (shape := cls(**sizes)).devices > _MOST_DEVICES:
            raise Invalid(f"must have at most {_MOST_DEVICES} devices, not {shape.devices}")
        return shape

    @property
    def devices(self) -> int:
        return self.dp * self.ep * self.tp

    def __str__(self) -> str:
        sizes = dataclasses.asdict(self).items()
        return ",".join(f"{axis}={size}" for axis, size in sizes if size > 1) or "tp=1"


def shapes_for(devices: int, experts: bool) -> list[MeshShape]:
    """All that use exactly so many devices."""
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    return [
        MeshShape(dp, ep, devices // (dp * ep))
        for ep in (divisors if experts else [1])
        for dp in divisors
        if devices % (dp * ep) == 0
    ]
