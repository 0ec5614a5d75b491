"""A model's tokenizer and chat template."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from jaxinfer.checks import one_line, show
from jaxinfer.errors import CheckpointError, ContextLengthError, RequestError
from jaxinfer.files import read_optional_json, read_optional_text
from jaxinfer.text.chat.attachments import Attachments, EncodedChat
from jaxinfer.text.chat.escaping import Markers
from jaxinfer.text.chat.format import PLAIN, ChatFormat, ChatOptions
from jaxinfer.text.chat.media_parts import KINDS
from jaxinfer.text.chat.messages import LimitError, Messages, check_messages
from jaxinfer.text.chat.template import ChatTemplate, find_template
from jaxinfer.text.tokenizers.detokenizer import Detokenizer, TokenBytes
from jaxinfer.text.tokenizers.long_text import MAX_TOKENS, encode_in_pieces, encode_whole
from jaxinfer.text.tokenizers.tekken import (
    PICTURE,
    SPECIAL_TOKENS,
    TEKKEN_FILE,
    TekkenChat,
    read_tekken,
)
from jaxinfer.text.tokenizers.vocab_files import (
    extra_special_tokens,
    has_vocab_files,
    read_vocab_files,
)

MAX_DECODED_BYTES = 1 << 24

_TOKEN_NAMES = tuple(f"{use}_token" for use in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SLICE = 1 << 16  # Characters. This many are tokenised in milliseconds.


class _HugePromptError(LimitError, ContextLengthError):
    """As a `LimitError`, it is not tried again with the messages in another form."""


class Tokenizer:
    """Safe to share between threads.

    `special_tokens` maps names such as `eos_token` to their text, and `template` is Jinja source.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        template: str | None = None,
        vocab_size: int | None = None,  # The highest id plus one, which is slow to find.
    ) -> None:
        # Training runs leave these in the file, where they would cut or pad prompts in silence.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._config = {**special_tokens, "chat_template": template}
        self._token_bytes = TokenBytes(backend)
        self.vocab_size: int = vocab_size or max(backend.get_vocab().values(), default=-1) + 1
        self._markers = Markers(backend, self.vocab_size)
        self._template = (
            None if template is None else ChatTemplate(template, special_tokens, self._markers)
        )
        added = backend.get_added_tokens_decoder()
        self._added_ids = {token.content: id_ for id_, token in added.items()}
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        eos = special_tokens.get("eos_token")
        self.eos_token_id: int | None = None if eos is None else backend.token_to_id(eos)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def chat_format(self) -> ChatFormat:
        return self._chat_template().format

    def with_template(self, template: str) -> "Tokenizer":
        names = {name: text for name, text in self._config.items() if name in _TOKEN_NAMES and text}
        return Tokenizer(self._backend, names, template, self.vocab_size)

    def marker_ids(self, markers: Iterable[str]) -> dict[str, int]:
        """The ids of those that have a token of their own."""
        return {text: self._added_ids[text] for text in markers if text in self._added_ids}

    def serialised(self) -> tuple[str, dict[str, str | None]]:
        """A tokenizer.json and a tokenizer_config.json that `load_tokenizer` makes this from."""
        return self._backend.to_str(), dict(self._config)

    def first_difference(self, other: "Tokenizer") -> int | None:
        """The lowest id that they spell differently. Added tokens, which tuning renames, may."""
        ours, theirs = self._ordinary_tokens(), other._ordinary_tokens()
        return min(
            (id_ for id_, text in ours.items() if theirs.get(id_, text) != text), default=None
        )

    def _ordinary_tokens(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder()
        return {id_: text for text, id_ in self._backend.get_vocab().items() if id_ not in added}

    def encode(self, text: str) -> list[int]:
        """A prompt's ids. The tokenizer adds its start token unless the text begins with it."""
        ids, (start, end) = self.encode_bare(text), self._frame
        return (ids if len(start) == 1 and ids[:1] == start else start + ids) + end

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a text, and after it."""
        word = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).encode("a")
        framed = self._backend.post_process(word)
        at = framed.special_tokens_mask.index(0)
        return framed.ids[:at], framed.ids[at + 1 :]

    def encode_bare(self, text: str) -> list[int]:
        """With no start token."""
        return encode_in_pieces(self._encode, text)

    def encode_chat(
        self, messages: Messages, options: ChatOptions = PLAIN, context: int | None = None
    ) -> list[int]:
        """A conversation's ids. The template alone decides where special tokens go."""
        return self.encode_with_places(messages, options, context).ids

    def encode_with_places(
        self, messages: Messages, options: ChatOptions, context: int | None = None
    ) -> EncodedChat:
        """As `encode_chat`, and says where the attachments are."""
        check_length = partial(self.refuse_huge, context=context)
        text = self._chat_template().render(messages, options, check_length)
        return self._encode_tagged(text, options.attachments)

    def render_escaped(self, messages: Messages, options: ChatOptions) -> str:
        """For comparing prompts. It does not check that every message is in it."""
        return self._chat_template().render_unchecked(messages, options)

    def encode_escaped(self, text: str, attachments: Attachments | None = None) -> list[int]:
        """The ids of what `render_escaped` gives, or of a part of it."""
        return self._encode_tagged(text, attachments).ids

    def _encode_tagged(self, text: str, attachments: Attachments | None) -> EncodedChat:
        if attachments is None:
            return EncodedChat(encode_in_pieces(self._markers.encode, text), {})
        spelled = "".join(
            piece if isinstance(piece, str) else self._markers.trusted(attachments.spelled(piece))
            for piece in attachments.split(text, KINDS)
        )
        ids = encode_in_pieces(self._markers.encode, spelled)
        placeholders = self.marker_ids(attachments.placeholders)
        return attachments.expand(ids, attachments.numbers_in(text), placeholders)

    def refuse_huge(self, text: str, context: int | None) -> None:
        """Raises if `text` is far beyond `context` tokens, for work that follows the context."""
        if context is None or len(text) <= max(_SLICE, 8 * context):
            return
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        counts = itertools.accumulate(len(self._encode(part)) for part in slices)
        if len(text) > context * self._longest_token or any(n > 2 * context for n in counts):
            raise _HugePromptError(
                f"the prompt has {len(text)} characters, "
                f"far more than fit in the context of {context} tokens",
                context,
            )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._backend.get_vocab()))

    def _chat_template(self) -> ChatTemplate:
        if self._template is None:
            raise RequestError("this model has no chat template; send a prompt instead of messages")
        return self._template

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        if len(ids) > MAX_TOKENS:
            raise RequestError(f"there are {len(ids)} token ids; the limit is {MAX_TOKENS}")
        size = sum(len(self.token_bytes(id_)) * count for id_, count in Counter(ids).items())
        if size > MAX_DECODED_BYTES:
            raise RequestError(f"these ids spell {size} bytes; the limit is {MAX_DECODED_BYTES}")
        detokenizer = self.detokenizer(skip_special=skip_special)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    def token_bytes(self, token_id: int) -> bytes:
        """What a token spells amid a text. Empty for an id that the tokenizer lacks."""
        return self._token_bytes.of(token_id) if 0 <= token_id < self.vocab_size else b""

    def detokenizer(self, context: Sequence[int] = (), *, skip_special: bool) -> Detokenizer:
        """Decodes the ids that follow `context`, one at a time."""
        return Detokenizer(self._token_bytes, self.special_ids if skip_special else (), context)

    def _encode(self, text: str) -> list[int]:
        return encode_whole(self._backend, text).ids


class TekkenTokenizer(Tokenizer):
    """Mistral's, whose chat format is code and not a template."""

    def __init__(self, path: Path) -> None:
        super().__init__(read_tekken(path), SPECIAL_TOKENS)
        self._chat = TekkenChat(path)

    @property
    def has_chat_template(self) -> bool:
        return True

    @property
    def chat_format(self) -> ChatFormat:
        return self._chat.format

    def encode_with_places(
        self, messages: Messages, options: ChatOptions, context: int | None = None
    ) -> EncodedChat:
        checked = check_messages(messages)
        calls = [str(call) for message in checked for call in message.get("tool_calls", ())]
        shown = ("content", "reasoning") if self.chat_format.think else ("content",)
        texts = [message.get(key, "") for message in checked for key in shown]
        text = "\n".join([*texts, *calls])
        self.refuse_huge(text, context)
        if len(text) > MAX_TOKENS // 4:  # mistral-common has no limits, so ours are tried first.
            self.encode_bare(text)
        ids, numbers = self._chat.encode(checked, options)
        if (attachments := options.attachments) is None:
            return EncodedChat(ids, {})
        pictures = (self._encode(attachments.spelled(number)) for number in numbers)
        spelled = [next(pictures) if id_ == PICTURE else [id_] for id_ in ids]
        placeholders = self.marker_ids(attachments.placeholders)
        return attachments.expand(list(itertools.chain(*spelled)), numbers, placeholders)

    def render_escaped(self, messages: Messages, options: ChatOptions) -> str:
        """One character for each id."""
        return "".join(map(chr, self.encode_chat(messages, options)))

    def encode_escaped(self, text: str, attachments: Attachments | None = None) -> list[int]:
        return list(map(ord, text))


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer in a checkpoint's folder, if any. Of two, one that can chat wins."""
    tokenizer = _load_json(folder)
    if (tokenizer and tokenizer.has_chat_template) or not os.path.lexists(folder / TEKKEN_FILE):
        return tokenizer
    return TekkenTokenizer(folder / TEKKEN_FILE)


def _load_json(folder: Path) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    source = read_optional_text(path)
    if source is None and not has_vocab_files(folder):
        return None
    config_path = folder / "tokenizer_config.json"
    config = read_optional_json(config_path)
    # Checkpoints from before `added_tokens_decoder` keep these names in a file of their own.
    older = "added_tokens_decoder" not in config
    names = config | (read_optional_json(folder / "special_tokens_map.json") if older else {})
    if source is None:
        backend, named = _from_vocab_files(folder, names)
    else:
        try:
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises the base class.
            raise CheckpointError(f"{path} is not a valid tokenizer: {one_line(error)}") from None
        _add_listed_tokens(backend, config.get("added_tokens_decoder") or {}, config_path)
        named = _named_tokens(names, folder)
    return Tokenizer(backend, named, find_template(folder, config))


def _from_vocab_files(
    folder: Path, config: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """These files list no added token, so the config's special tokens are added too."""
    backend, assumed = read_vocab_files(folder, config)
    named = _named_tokens({**assumed, **config}, folder)
    special = [*named.values(), *extra_special_tokens(config, folder)]
    path, listed = folder / "tokenizer_config.json", config.get("added_tokens_decoder")
    if listed is None:
        path = folder / "added_tokens.json"
        listed = {
            str(id_): {
                "content": text,
                "special": text in special,
                "normalized": text not in special,
            }
            for text, id_ in read_optional_json(path).items()
        }
    _add_listed_tokens(backend, listed, path)
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in special if text not in present])
    return backend, named


def _named_tokens(config: Mapping[str, Any], folder: Path) -> dict[str, str]:
    named = {}
    for name in _TOKEN_NAMES:
        entry = config.get(name)
        content = entry.get("content") if isinstance(entry, dict) else entry
        if isinstance(content, str):
            named[name] = content
        elif entry is not None:
            raise CheckpointError(f"{name} in {folder} is not a token: {show(entry)}")
    return named


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: Any, path: Path) -> None:
    """Fine-tunes often list their new tokens in the config and leave `tokenizer.json` as it was."""
    try:
        wanted = {
            int(token_id): tokenizers.AddedToken(
                entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            )
            for token_id, entry in listed.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(f"added_tokens_decoder in {path} is malformed") from None
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    missing = {id_: token for id_, token in sorted(wanted.items()) if token.content not in present}
    if missing:
        backend.add_tokens(list(missing.values()))
    for token_id, token in missing.items():
        if (actual := backend.token_to_id(token.content)) != token_id:
            raise CheckpointError(
                f"{path} gives {show(token.content)} id {token_id}, "
                f"but the vocabulary makes it {actual}"
            )
