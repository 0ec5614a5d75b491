"""Logits that are not finite are the server's fault, on every route."""

import contextlib

import grpc
import pytest

from jaxinfer import InternalError, SamplingParams
from jaxinfer.engine.weight_update import WeightUpdate
from serve.grpc.client import ServerError
from tests.serve.harness import VOCAB_SIZE, wait_until
from tests.serve.http import support

EVERY_TOKEN = range(VOCAB_SIZE)
GENERATING, SCORING = {"max_tokens": 2}, {"max_tokens": 0, "prompt_logprobs": 1}


def complete(service, ids, **settings):
    return service.complete([service.prepare(token_ids=ids, params=SamplingParams(**settings))])


def fail(service, ids, **settings):
    """Also waits for the prompts that the engine then tests the model with."""
    with pytest.raises(InternalError, match="not finite"):
        complete(service, ids, **settings)
    wait_until(lambda: not service._engine._scheduler.probe._unanswered)


@pytest.mark.parametrize("settings", [GENERATING, SCORING])
def test_they_are_an_internal_error_that_is_logged_and_counted(start, settings, caplog):
    server = start(poison=[7])
    with pytest.raises(ServerError, match="not finite") as caught:
        list(server.client.generate([7, 8], SamplingParams(**settings)))
    assert caught.value.code == grpc.StatusCode.INTERNAL
    assert server.service.observations.endings["error"] == 1
    assert "A request failed: the model's logits" in caplog.text
    with pytest.raises(InternalError, match="not finite"):
        server.service.score([server.service.prepare_scoring([7, 8], None)])


def test_over_http_they_give_500_and_a_broken_model_turns_health_red():
    service = support.fake_service(poison=EVERY_TOKEN)
    with contextlib.closing(service), contextlib.closing(support.Server(service)) as server:
        assert server.ask("/health").status == 200
        for route in support.ROUTES:
            reply = server.ask(route, support.body_for(route))
            assert reply.status == 500 and "not finite" in reply.text
        wait_until(lambda: server.ask("/health").status == 503)


def test_no_bad_token_turns_health_red_however_often_it_is_sent(start):
    service = start().service
    probed = {token for job in service._engine._scheduler.probe._jobs for token in job.prompt.ids}
    for token in (0, 7, *probed):
        service.runner.poison = [token]
        fail(service, [token], n=8, **GENERATING)
        assert service.healthy
    assert complete(service, [1, 2], **GENERATING)[0].finish_reason == "length"


def test_a_bad_start_token_turns_health_red_until_the_weights_change():
    service = support.fake_service(support.tokenizer(adds_start=True), poison=[1])
    with contextlib.closing(service):
        fail(service, service.tokenize("hello"), **GENERATING)
        wait_until(lambda: not service.healthy)
        service._engine.update_weights(WeightUpdate(lambda: setattr(service.runner, "poison", ())))
        assert complete(service, service.tokenize("hello"), **GENERATING)
        assert service.healthy
