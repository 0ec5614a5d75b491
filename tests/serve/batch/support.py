"""A model whose files and plan are real, and whose runner is a fake."""

from jaxinfer.startup import planning
from tests.serve.harness import LoadedRunner


def fake_loading(set_attribute, loaded, **runner):
    """Each runner that is loaded is added to `loaded`. `on_call` is as for `FakeRunner`."""
    on_call = runner.pop("on_call", None)

    def load(planned, _):
        limits = planned.plan.limits
        loaded.append(LoadedRunner(**{"slots": limits.slots, "context": limits.context} | runner))
        loaded[-1].on_call = on_call
        return loaded[-1]

    set_attribute(planning, "load", load)


def openai_line(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
