"""The running device: loads a plan's programs and weights, and launches them for the engine."""

from jaxinfer.runtime.loading import load_runner
from jaxinfer.runtime.runner import DeviceRunner

__all__ = ["DeviceRunner", "load_runner"]
