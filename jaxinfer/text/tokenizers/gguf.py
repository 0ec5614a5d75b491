"""Rebuilds a model's original tokenizer from a GGUF file's metadata.

For byte-level BPE the file holds the vocabulary and merges, but only a name (`tokenizer.ggml.pre`)
for how text is split before merging. A wrong guess there gives valid ids that the model was never
trained on, so a name that is not in `SCHEMES` is refused.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import tokenizers
from tokenizers import processors

from jaxinfer.checks import show
from jaxinfer.errors import CheckpointError
from jaxinfer.text.tokenizers.byte_level import SCHEMES, Scheme, byte_level
from jaxinfer.text.tokenizers.sentencepiece import EVERY_TEXT, PREPEND_SCHEMES, SPACE, sentencepiece
from jaxinfer.text.tokenizers.tokenizer import Tokenizer

_T = TypeVar("_T")
_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
}
_NO_TOKEN = (-1, 2**32 - 1)  # llama.cpp's "none", signed and unsigned.
_TAG_OR_SPACES = re.compile(rf"<.+>|\[.+\]|[\n\t{SPACE}]+")
_NAMED_IDS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # The format spells it so.
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}


class _Fields:
    """Checked access to the keys under one prefix."""

    def __init__(self, metadata: Mapping[str, Any], source: str, prefix: str = _PREFIX) -> None:
        self._metadata = metadata
        self._source = source
        self._prefix = prefix

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._source}: {self._prefix}{name} {problem}")

    def optional(self, name: str, kind: type[_T]) -> _T | None:
        value = self._metadata.get(self._prefix + name)
        if value is not None and type(value) is not kind:
            raise self.error(name, f"must be {_KINDS[kind]}, not {show(value)}")
        return value

    def required(self, name: str, kind: type[_T]) -> _T:
        value = self.optional(name, kind)
        if value is None:
            raise self.error(name, "is missing")
        return value

    def items(self, name: str, kind: type[_T]) -> list[_T]:
        values = self.required(name, list)
        for index, value in enumerate(values):
            if type(value) is not kind:
                raise self.error(f"{name}[{index}]", f"must be {_KINDS[kind]}, not {show(value)}")
        return values


def tokenizer_from_gguf(metadata: Mapping[str, Any], source: str) -> Tokenizer | None:
    """The file's tokenizer, or None if it has none. `source` names the file in errors."""
    fields = _Fields(metadata, source)
    model = fields.optional("model", str)
    if model in ("none", "no_vocab") or (model is None and _PREFIX + "tokens" not in metadata):
        return None
    if fields.required("model", str) not in ("gpt2", "llama"):
        supported = "'gpt2' (byte-level BPE) and 'llama' (SentencePiece)"
        raise fields.error("model", f"is {show(model)}; only {supported} are supported")
    template = _Fields(metadata, source, "tokenizer.").optional("chat_template", str)
    if template is not None and re.fullmatch(r"mistral-v[\w-]+", template):
        template = None  # The name of a format that llama.cpp has built in. It is not Jinja.
    backend, named = _byte_level(fields) if model == "gpt2" else _sentencepiece(fields, template)
    last_first = reversed(range(len(fields.required("tokens", list))))
    highest = next(id_ for id_ in last_first if backend.id_to_token(id_) is not None)
    return Tokenizer(backend, named, template, highest + 1)


def _byte_level(fields: _Fields) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    scheme = _scheme(fields)
    tokens, types = fields.items("tokens", str), fields.items("token_type", int)
    vocabulary = _vocabulary(fields, tokens, types)
    named = _named_tokens(fields, tokens, vocabulary)
    backend = byte_level(vocabulary, _merges(fields, vocabulary), scheme)
    _add_tokens(backend, vocabulary, types)
    backend.post_processor = _framing(fields, scheme.add_bos, named, vocabulary)
    return backend, named


def _sentencepiece(
    fields: _Fields, template: str | None
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    tokens, types = fields.items("tokens", str), fields.items("token_type", int)
    scores = fields.items("scores", float)
    for name, values in (("scores", scores), ("token_type", types)):
        if len(values) != len(tokens):
            raise fields.error(name, f"has {len(values)} entries for {len(tokens)} tokens")
    prepend = _prepend_scheme(fields, tokens, template or "")
    spaced = set()
    if prepend == "never":  # The converter writes Gemma's runs of spaces as plain spaces.
        spaced = {
            token.replace(" ", SPACE) for token in tokens if " " in token or not token.strip(SPACE)
        }
        tokens = [token.replace(" ", SPACE) for token in tokens]
        types = [
            _USER_DEFINED if type_ == _NORMAL and _was_user_defined(token, score) else type_
            for token, score, type_ in zip(tokens, scores, types, strict=True)
        ]
    vocabulary = _vocabulary(fields, tokens, types)
    named = _named_tokens(fields, tokens, vocabulary)
    ordinary = {token: scores[id_] for token, id_ in vocabulary.items() if types[id_] == _NORMAL}
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else named.get("unk_token")
    backend = sentencepiece(vocabulary, ordinary, unknown, prepend)
    _add_tokens(backend, vocabulary, types, normalised=spaced)
    backend.post_processor = _framing(fields, True, named, vocabulary)
    return backend, named


def _was_user_defined(piece: str, score: float) -> bool:
    """The converter calls these normal unless tokenizer_config.json lists them.

    No merges lead to Gemma's `<start_of_turn>`, so it would be spelled out. SentencePiece gives
    such a piece a score of 0, and its learnt pieces have negative ones, beginning with -0.
    """
    unranked = score == 0 and math.copysign(1, score) > 0
    return unranked and _TAG_OR_SPACES.fullmatch(piece) is not None


def _prepend_scheme(fields: _Fields, tokens: Sequence[str], template: str) -> str:
    """Where the original puts a space before text. Few files say more than whether it does."""
    if fields.optional("add_space_prefix", bool) is False:
        return "never"
    if (scheme := fields.optional("metaspace.prepend_scheme", str)) is None:
        # Mistral's templates write the space after a special token themselves.
        return "first" if "[INST]" in tokens or "' [INST] '" in template else EVERY_TEXT
    if scheme not in PREPEND_SCHEMES:
        raise fields.error("metaspace.prepend_scheme", f"is {show(scheme)}, which is unknown")
    return scheme


def _add_tokens(
    backend: tokenizers.Tokenizer,
    vocabulary: Mapping[str, int],
    types: Sequence[int],
    normalised: Collection[str] = (),
) -> None:
    """These are in the vocabulary already, and so keep their ids."""
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                token, normalized=token in normalised, special=types[id_] != _USER_DEFINED
            )
            for token, id_ in vocabulary.items()
            if types[id_] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )


def _scheme(fields: _Fields) -> Scheme:
    name = fields.optional("pre", str)
    if name is None:
        raise fields.error("pre", "is missing; convert the model again with a current llama.cpp")
    if name not in SCHEMES:
        raise fields.error("pre", f"is {show(name)}; supported are {', '.join(SCHEMES)}")
    if fields.optional("add_space_prefix", bool):
        raise fields.error("add_space_prefix", f"is true, which is not supported with {name!r}")
    return SCHEMES[name]


def _vocabulary(fields: _Fields, tokens: Sequence[str], types: Sequence[int]) -> dict[str, int]:
    """Each token's id, without the fillers that pad the list to the embedding's row count."""
    if len(types) != len(tokens):
        raise fields.error("token_type", f"has {len(types)} entries for {len(tokens)} tokens")
    vocabulary: dict[str, int] = {}
    for id_, (token, type_) in enumerate(zip(tokens, types, strict=True)):
        if not _NORMAL <= type_ <= _BYTE:
            raise fields.error(f"token_type[{id_}]", f"is {show(type_)}, which is no token type")
        # Older converters marked their fillers as user-defined.
        if type_ == _UNUSED or (type_ == _USER_DEFINED and token == f"[PAD{id_}]"):
            continue
        if (first := vocabulary.setdefault(token, id_)) != id_:
            raise fields.error("tokens", f"holds {show(token)} twice, as ids {first} and {id_}")
    if not vocabulary:
        raise fields.error("tokens", "holds no token that is in use")
    try:
        "".join(vocabulary).encode()
    except UnicodeEncodeError:
        raise fields.error("tokens", "holds a token that is not valid UTF-8") from None
    return vocabulary


def _merges(fields: _Fields, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for index, merge in enumerate(fields.items("merges", str)):
        left, space, right = merge.partition(" ")
        if not (space and left in vocabulary and right in vocabulary):
            raise fields.error(f"merges[{index}]", f"is not two tokens: {show(merge)}")
        if left + right not in vocabulary:
            raise fields.error(f"merges[{index}]", f"does not make a token: {show(merge)}")
        pairs.append((left, right))
    return pairs


def _named_tokens(
    fields: _Fields, tokens: Sequence[str], vocabulary: Mapping[str, int]
) -> dict[str, str]:
    """The text of `bos_token` and the other variables that a chat template may use."""
    named = {}
    for name, key in _NAMED_IDS.items():
        id_ = fields.optional(key, int)
        if id_ is None or id_ in _NO_TOKEN:
            continue
        if not 0 <= id_ < len(tokens):
            raise fields.error(key, f"is {show(id_)}, outside 0 to {len(tokens) - 1}")
        if name in ("bos_token", "eos_token") and vocabulary.get(tokens[id_]) != id_:
            raise fields.error(key, f"is {id_}, which is an unused token")
        named[name] = tokens[id_]
    return named


def _framing(
    fields: _Fields, add_bos: bool, named: Mapping[str, str], vocabulary: Mapping[str, int]
) -> processors.TemplateProcessing:
    """Puts the start and end tokens around a plain prompt, if the model wants them."""
    frame, special = [], []
    for name, default in (("bos_token", add_bos), ("eos_token", False)):
        asked = fields.optional(f"add_{name}", bool)
        if not (default if asked is None else asked):
            frame.append("")
            continue
        if name not in named:
            raise fields.error(_NAMED_IDS[name], "is missing, and every prompt needs that token")
        # The frame uses our name for the token, whose own text may hold a space or a colon.
        frame.append(name)
        special.append({"id": name, "ids": [vocabulary[named[name]]], "tokens": [named[name]]})
    return processors.TemplateProcessing(single=" $A ".join(frame).split(), special_tokens=special)
