"""Callers share a service, but not their cached prompts."""

import pytest

from jaxinfer import SamplingParams
from jaxinfer.service import Caller, Service
from tests.jaxinfer.engine.harness import prompt
from tests.support.fake_runner import FakeRunner

KINDS = {"attention": {}, "recurrent": {"state_bytes": 100, "snapshots": 64}}
# Some would collide if the key and the salt were simply joined, or an unset one were spelled out.
TENANTS = [
    *((None, None), ("a", None), (None, "a"), ("ab", "c"), ("a", "bc"), ("abc", None)),
    *(("None", None), ("null", None), ("", None), ('a", "b', "c"), ("a", 'b", "c')),
]


def ask(service, key, salt, address=None):
    params = SamplingParams(max_tokens=3, seed=1, cache_salt=salt)
    return service.prepare(token_ids=prompt(200), params=params, caller=Caller(key, address))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("together", [False, True])
def test_a_prompt_is_reused_only_under_the_same_key_and_salt(kind, together):
    service = Service(FakeRunner(slots=16, **KINDS[kind]))
    requests = [ask(service, *tenant) for tenant in TENANTS]
    groups = [requests] if together else [[request] for request in requests]
    first = [done for group in groups for done in service.complete(group)]
    assert {done.usage.cached_tokens for done in first} == {0}
    assert service.stats()["prefilled_tokens"] == 199 * len(TENANTS)
    again = service.complete([ask(service, *tenant, "elsewhere") for tenant in TENANTS])
    assert {done.usage.cached_tokens for done in again} == {192}
    assert len({tuple(done.token_ids) for done in first + again}) == 1
    service.close()
