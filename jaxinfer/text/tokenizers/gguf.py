"""Rebuilds a model's original tokenizer from a GGUF file's metadata.

The file holds the vocabulary and merges, but only a name (`tokenizer.ggml.pre`) for how text is
split before merging. A wrong guess there gives valid ids that the model was never trained on, so
a name that is not in `_SCHEMES` is refused.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxinfer.checks import show
from jaxinfer.errors import CheckpointError
from jaxinfer.text.tokenizers.tokenizer import Tokenizer

_T = TypeVar("_T")
_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list"}
_NO_TOKEN = (-1, 2**32 - 1)  # llama.cpp's "none", signed and unsigned.
_NAMED_IDS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # The format spells it so.
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}


@dataclass(frozen=True)
class _Scheme:
    """What the original tokenizer.json says and a GGUF file leaves out."""

    splits: tuple[str, ...]  # Each pattern cuts up the pieces that the one before it made.
    nfc: bool = False  # llama.cpp never normalises, but the models were trained with it.
    ignore_merges: bool = False  # A piece that is in the vocabulary is taken whole.
    add_bos: bool = False  # For files that do not say.


def _words(letters: str, digits: str) -> str:
    """The pattern of Llama 3 and Qwen, which differ in what is a letter and in digits a piece."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _tekken(digits: str) -> _Scheme:
    """Mistral's, which Nemotron uses too. A word ends where its letters go from small to big."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    big, small = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = f"{lead}{big}*{small}+|{lead}{big}+{small}*|{digits}|{rest}"
    return _Scheme((pattern,), ignore_merges=True, add_bos=True)


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _Scheme((_words(r"\p{L}", r"\p{N}{1,3}"),), ignore_merges=True, add_bos=True)
_SCHEMES = {
    "gpt-2": _Scheme((_GPT2_WORDS,)),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "pixtral": _tekken(r"\p{N}"),
    "qwen2": _Scheme((_words(r"\p{L}", r"\p{N}"),), nfc=True),
    "qwen35": _Scheme((_words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "smollm": _Scheme((r"\p{N}", _GPT2_WORDS)),
    "tekken": _tekken(r"\p{N}"),
    "tekken-num3": _tekken(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"),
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
    if fields.required("model", str) != "gpt2":
        raise fields.error("model", f"is {show(model)}; only 'gpt2' (byte-level BPE) is supported")
    scheme = _scheme(fields)
    tokens, types = fields.items("tokens", str), fields.items("token_type", int)
    vocabulary = _vocabulary(fields, tokens, types)
    named = _named_tokens(fields, tokens, vocabulary)

    merges = _merges(fields, vocabulary)
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, ignore_merges=scheme.ignore_merges)
    )
    if scheme.nfc:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(tokenizers.Regex(split), "isolated") for split in scheme.splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    # These are in the vocabulary already, and so keep their ids.
    backend.add_tokens(
        [
            tokenizers.AddedToken(token, normalized=False, special=types[id_] != _USER_DEFINED)
            for token, id_ in vocabulary.items()
            if types[id_] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    backend.post_processor = _framing(fields, scheme, named, vocabulary)
    template = _Fields(metadata, source, "tokenizer.").optional("chat_template", str)
    if template is not None and re.fullmatch(r"mistral-v[\w-]+", template):
        template = None  # The name of a format that llama.cpp has built in. It is not Jinja.
    return Tokenizer(backend, named, template)


def _scheme(fields: _Fields) -> _Scheme:
    name = fields.optional("pre", str)
    if name is None:
        raise fields.error("pre", "is missing; convert the model again with a current llama.cpp")
    if name not in _SCHEMES:
        raise fields.error("pre", f"is {show(name)}; supported are {', '.join(_SCHEMES)}")
    if fields.optional("add_space_prefix", bool):
        raise fields.error("add_space_prefix", f"is true, which is not supported with {name!r}")
    return _SCHEMES[name]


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
    fields: _Fields, scheme: _Scheme, named: Mapping[str, str], vocabulary: Mapping[str, int]
) -> processors.TemplateProcessing:
    """Puts the start and end tokens around a plain prompt, if the model wants them."""
    frame, special = [], []
    for name, default in (("bos_token", scheme.add_bos), ("eos_token", False)):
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
