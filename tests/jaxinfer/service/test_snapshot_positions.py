"""Each mark must lie just before the place where the real next prompt parts from this one."""

import pytest
import tokenizers

from jaxinfer.service.prepare.snapshot_positions import Marks, chat_marks
from jaxinfer.text.tokenizers.tokenizer import Tokenizer
from tests.support.checkpoints import CHAT_TEMPLATE, write_tokenizer

# Like Qwen's: it opens a think tag, and shows reasoning only after the user's last message.
THINKING = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}"
    "{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > ns.last %}"
    "<think>\n{{ m.reasoning }}</think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)


def say(role, words):
    return {
        "role": role,
        "content": f"{role} says <|im_end|> {words} " * 20,
        "reasoning": "Hm. " * 30,
    }


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), 331)
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, THINKING], ids=["plain", "thinking"])
def test_marks_are_where_later_prompts_part(backend, template):
    tokenizer = Tokenizer(backend, {}, template)

    def marks(messages):
        return chat_marks(tokenizer, messages, len(tokenizer.encode_chat(messages)))

    def check(mark, messages, later):
        now, then = tokenizer.encode_chat(messages), tokenizer.encode_chat(later)
        assert now[:mark] == then[:mark] and now[: mark + 3] != then[: mark + 3]

    chat = [say("system", "be brief"), say("user", "hello")]
    stable, (system,) = marks(chat)
    check(system, chat, [chat[0], {"role": "user", "content": "Why?"}])
    check(stable, chat, [*chat, say("assistant", "hi"), say("user", "more")])

    chat += [say("assistant", "a call"), say("tool", "a result")]
    stable, (_, asked) = marks(chat)
    check(stable, chat, [*chat, say("assistant", "another call"), say("tool", "another result")])
    check(asked, chat, [*chat, say("assistant", "done"), say("user", "thanks")])


def test_a_template_that_refuses_other_conversations_gives_no_marks(backend):
    template = "{{ raise_exception('no') if messages | length != 2 }}" + CHAT_TEMPLATE
    chat = [say("user", "one"), say("user", "two")]
    assert chat_marks(Tokenizer(backend, {}, template), chat, 999) == Marks()
