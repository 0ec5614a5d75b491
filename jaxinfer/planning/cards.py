"""GPUs that can be planned for without being here."""

import tomllib
from dataclasses import dataclass
from typing import ClassVar

from jaxinfer.checkpoints import configs_folder
from jaxinfer.checks import Invalid, show
from jaxinfer.errors import OptionError
from jaxinfer.options import byte_count
from pallas_kernels import Target


@dataclass(frozen=True)
class Card:
    """Stands in for a `jax.Device`."""

    device_kind: str
    memory: int
    target: Target  # It has no architecture if only the card's size is known.

    platform: ClassVar[str] = "gpu"


def find_card(name: str) -> Card:
    """`name` is a key of configs/devices.toml, or a size with its unit."""
    cards = tomllib.loads((configs_folder() / "devices.toml").read_text(encoding="utf-8"))
    if card := cards.get(name.lower()):
        target = Target("gpu", card["architecture"], card["shared_kib"] << 10, card["processors"])
        return Card(card["kind"], card["memory_mib"] << 20, target)
    try:
        if name.strip()[-1:].isalpha():  # A bare 4090 is more likely a card than a size.
            return Card(f"a GPU of {name.strip()}", byte_count(name, 1), Target("gpu"))
    except Invalid:
        pass
    raise OptionError(
        f"device {show(name)} is not known; give a size such as 24GiB, or one of {', '.join(cards)}"
    )
