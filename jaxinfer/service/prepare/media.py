"""Opens a conversation's pictures and clips, and finds their places in the prompt.

It reads only their headers, and a clip's timestamps and first frame. An agent cannot take a tool's
result back, so there a note stands in for a file that would be refused.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxinfer.checks import Invalid, named, show
from jaxinfer.engine.prompt import Media, Segment
from jaxinfer.errors import RequestError
from jaxinfer.media import limits
from jaxinfer.media.clips import Clip, open_clip
from jaxinfer.media.expansion import Expansion
from jaxinfer.media.pictures import open_picture
from jaxinfer.media.processors import Processor
from jaxinfer.service.prepare.media_checks import Check, Findings, SentFile
from jaxinfer.text.chat.attachments import Attachment, Attachments
from jaxinfer.text.chat.media_parts import (
    KINDS,
    NO_ROOM,
    NOUNS,
    Kind,
    MediaPart,
    content_of,
    map_media,
    media_in,
    note_for,
)
from jaxinfer.text.chat.messages import Messages, check_messages, media_note

_Index = tuple[int, int]  # Of a message, and of a part in its content.


class _Sent(NamedTuple):
    file: SentFile
    expansion: Expansion


@dataclass(frozen=True)
class OpenedMessages:
    messages: Messages  # With a tag for each attachment.
    attachments: Attachments | None = None
    sent: Sequence[_Sent] = ()  # By the attachments' numbers.

    @property
    def nbytes(self) -> int:
        return sum(one.file.item.nbytes for one in self.sent)


class MediaReader:
    """Thread-safe. `vision` prepares the model's pictures, or says why it takes none."""

    def __init__(self, vision: Processor | str | None) -> None:
        self._processor = vision if isinstance(vision, Processor) else None
        self._reason = f": {vision}" if isinstance(vision, str) else ""
        self._findings = Findings()

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """Those that the model takes."""
        if self._processor is None:
            return ()
        return KINDS if self._processor.takes_clips else ("image",)

    def open(self, messages: Messages, salt: bytes) -> OpenedMessages:
        parts = list(media_in(messages))
        if not parts:
            return OpenedMessages(messages)
        required = self._open_required([one for one in parts if not one.in_result], salt)
        totals = limits.check_totals(one.file.item for one in required.values())
        results = self._open_results([one for one in parts if one.in_result], salt, totals)
        opened = required | results
        attachments, sent = Attachments(), list[_Sent]()

        def tagged(one: MediaPart) -> dict[str, Any]:
            found = opened[one.message, one.at]
            if not isinstance(found, _Sent):
                return {"type": "text", "text": found}
            sent.append(found)
            assert self._processor
            expansion = found.expansion
            marker = self._processor.marker if one.kind == "image" else self._processor.clip_marker
            attachment = Attachment(one.kind, marker, expansion.pieces, expansion.placeholder)
            return {"type": "text", "text": attachments.add(attachment)}

        checked = check_messages(map_media(messages, tagged), attachments.join)
        return OpenedMessages(checked, attachments if sent else None, sent)

    def placed(
        self, opened: OpenedMessages, places: Mapping[int, Sequence[range]]
    ) -> tuple[Media, ...]:
        """`places` are as in `EncodedChat`."""
        media = []
        for number, runs in places.items():
            assert self._processor
            file, expansion = opened.sent[number]
            segments = tuple(_segments(expansion, runs, self._processor.tower.merge))
            is_clip = isinstance(file.item, Clip)
            media.append(Media(segments, expansion.digest, expansion.load, is_clip))
        return tuple(media)

    def checks(self, opened: OpenedMessages) -> list[Check]:
        """One for each file that is not known to be sound."""
        # A file that a user sent too must be refused, and not only noted.
        users_last = sorted((one.file for one in opened.sent), key=lambda file: not file.in_result)
        files = {file.item.digest: file for file in users_last}.values()
        return [Check(file, self._findings) for file in files if self._findings.fault(file) != ""]

    def _open_required(self, parts: Sequence[MediaPart], salt: bytes) -> dict[_Index, _Sent]:
        """Those outside tools' results. A fault in one refuses the request."""
        counts = Counter(one.kind for one in parts if one.kind in self.kinds)
        limits.Totals(pictures=counts["image"], clips=counts["video"]).check()

        def required(one: MediaPart) -> _Sent:
            try:
                sent = self._open(one, self._content(one), salt)
                self._refuse_known_fault(sent.file)
            except RequestError as fault:
                raise Invalid(f"cannot be used: {fault}") from None
            return sent

        return {(one.message, one.at): named(one.place, required, one) for one in parts}

    def _open_results(
        self, parts: Sequence[MediaPart], salt: bytes, totals: limits.Totals
    ) -> dict[_Index, _Sent | str | None]:
        """Each file or its note. The newest get the room that `totals` leave.

        A file counts once its header opens, so what decoding later finds changes no other's place.
        """
        opened: dict[_Index, _Sent | str | None] = {}
        # Files that fail to open take no room, but they take time.
        tries = {"image": 2 * limits.MAX_PICTURES, "video": 2 * limits.MAX_CLIPS}
        for one in reversed(parts):
            try:
                content = self._content(one)
                if not tries[one.kind]:
                    raise RequestError(NO_ROOM)
                tries[one.kind] -= 1
                sent = self._open(one, content, salt)
                if not _fits(more := totals.plus(sent.file.item)):
                    tries[one.kind] = 0
                    raise RequestError(NO_ROOM)
                totals = more
                self._refuse_known_fault(sent.file)
                opened[one.message, one.at] = sent
            except (Invalid, RequestError) as fault:
                opened[one.message, one.at] = self._note(one.kind, fault)
        return opened

    def _content(self, one: MediaPart) -> object:
        if one.kind not in self.kinds:
            raise Invalid(
                f"has {one.kind} input ({show(one.part.get('type', one.kind))}), "
                f"but this model takes no {NOUNS[one.kind]}s{self._reason}"
            )
        return content_of(one.part, one.kind)

    def _open(self, one: MediaPart, content: object, salt: bytes) -> _Sent:
        assert self._processor
        item = open_picture(content) if one.kind == "image" else open_clip(content)
        return _Sent(SentFile(item, salt, one.place, one.in_result), self._processor.expand(item))

    def _refuse_known_fault(self, file: SentFile) -> None:
        if fault := self._findings.fault(file):
            raise RequestError(fault)

    def _note(self, kind: Kind, fault: Exception) -> str | None:
        return note_for(kind, fault) if kind in self.kinds else media_note(kind, bool(self.kinds))


def _fits(totals: limits.Totals) -> bool:
    try:
        totals.check()
    except RequestError:
        return False
    return True


def _segments(expansion: Expansion, runs: Sequence[range], merge: int) -> Iterator[Segment]:
    """A segment takes whole runs: one, or for Pixtral one for each row."""
    left = iter(runs)
    for grid in expansion.grids:
        own, tokens = [], grid.rows * grid.columns // merge**2
        while tokens > 0:
            own.append(next(left))
            tokens -= len(own[-1])
        yield Segment(tuple(own), *grid)
