"""The one interface that every way in translates: the Python API, the command line and gRPC."""

from jaxinfer.engine.fair_queue import Caller
from jaxinfer.service.prepare.requests import Request
from jaxinfer.service.service import Service
from jaxinfer.startup.planning import ModelPlan, estimate_model, plan_model
from jaxinfer.text.chat.tools import Tools

__all__ = ["Caller", "ModelPlan", "Request", "Service", "Tools", "estimate_model", "plan_model"]
