"""The device side of the engine: its memory plan, step programs, state and mesh."""

from jaxinfer.runtime.loading import load_runner
from jaxinfer.runtime.plan import Plan, plan_runtime
from jaxinfer.runtime.runner import DeviceRunner

__all__ = ["DeviceRunner", "Plan", "load_runner", "plan_runtime"]
