"""Which process this is, of how many, and where they meet."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxinfer.checks import show
from jaxinfer.errors import OptionError

VARIABLES = {
    "coordinator": "JAXINFER_COORDINATOR",
    "processes": "JAXINFER_PROCESSES",
    "process_id": "JAXINFER_PROCESS_ID",
}
_MOST_PROCESSES = 4096
_ADDRESS = re.compile(r"(?:\[([^]]+)\]|([^:\[\]]+)):([0-9]{1,5})")


@dataclass(frozen=True)
class Membership:
    host: str  # Process 0's.
    port: int
    size: int
    id: int
    join_seconds: float
    silence_seconds: float

    @classmethod
    def read(cls, flags: Mapping[str, object]) -> "Membership | None":
        """Flags beat the environment. None if neither says anything."""
        values = {name: flags.get(name, os.environ.get(key)) for name, key in VARIABLES.items()}
        missing = [name for name, value in values.items() if value in (None, "")]
        if len(missing) == len(values):
            return None
        if missing:
            raise OptionError(
                "--coordinator, --processes and --process-id go together, "
                f"and {_flag(missing[0])} is not set"
            )
        match = _ADDRESS.fullmatch(address := str(values["coordinator"]))
        if match is None or not 0 < int(match[3]) < 2**16:
            raise OptionError(f"{_flag('coordinator')} must be HOST:PORT, not {show(address)}")
        size = _integer("processes", values["processes"], 1, _MOST_PROCESSES)
        return cls(
            host=match[1] or match[2],
            port=int(match[3]),
            size=size,
            id=_integer("process_id", values["process_id"], 0, size - 1),
            join_seconds=_seconds("JAXINFER_JOIN_SECONDS", 300),
            silence_seconds=_seconds("JAXINFER_SILENCE_SECONDS", 20),
        )

    @property
    def coordinator(self) -> str:
        return host_and_port(self.host, self.port)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')} (${VARIABLES[name]})"


def _integer(name: str, value: object, low: int, high: int) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", str(value)) and low <= int(str(value)) <= high):
        raise OptionError(f"{_flag(name)} must be from {low} to {high}, not {show(value)}")
    return int(str(value))


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 2 <= seconds <= 86_400:
        raise OptionError(f"${variable} must be from 2 to 86400 seconds, not {show(text)}")
    return seconds
