"""The data files that ship with the package."""

from pathlib import Path

from jaxinfer.checkpoints.files import read_json
from jaxinfer.checkpoints.hf_config import parse_config
from jaxinfer.models.config import ModelConfig


def configs_folder() -> Path:
    """A wheel installs it inside the package; in a checkout it lies beside the package."""
    package = Path(__file__).resolve().parent.parent
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"


def shipped_config(name: str) -> ModelConfig | None:
    """The shape of a well-known model, named as "Qwen3-8B" or "Qwen/Qwen3-8B"."""
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        return None
    for path in (configs_folder() / "models").glob("*.json"):
        if path.stem == name.rpartition("/")[2]:
            return parse_config(read_json(path), path)
    return None
