"""The label of a stored utterance: all that is known about it without reading its audio."""

import json
from dataclasses import dataclass
from itertools import starmap
from typing import Self

from unistream_jax.audio.timebase import SAMPLE_RATE, frame_count
from unistream_jax.data.utterance import Word


@dataclass(frozen=True, slots=True)
class Label:
    """A stored utterance's transcript, timestamps and other metadata.

    Attributes:
        id: Its name, which is unique in the data set.
        speaker: Its speaker's name.
        samples: The length of its audio at 24 kHz.
        words: Its timed words. They are None without timestamps, and empty without speech.
        untimed_text: The transcript, where `words` is None.
        language: A lower-case tag such as "en", where it is known.
        guessed: The indices of the words whose timestamps are interpolated.
        written: The corpus's own transcript, where its spoken form differs.
    """

    id: str
    speaker: str
    samples: int
    words: tuple[Word, ...] | None
    untimed_text: str = ""
    language: str = ""
    guessed: tuple[int, ...] = ()
    written: str = ""

    @property
    def seconds(self) -> float:
        """The length of its audio in seconds."""
        return self.samples / SAMPLE_RATE

    @property
    def frames(self) -> int:
        """The length of its audio in speech frames, of which a second has 7.5."""
        return frame_count(self.samples)

    @property
    def text(self) -> str:
        """The transcript, with or without timestamps."""
        return " ".join(word.text for word in self.words or ()) or self.untimed_text

    def to_bytes(self) -> bytes:
        words = self.words and [[w.text, round(w.start, 5), round(w.end, 5)] for w in self.words]
        fields = {"id": self.id, "speaker": self.speaker, "samples": self.samples, "words": words}
        optional = {"text": self.untimed_text, "language": self.language, "guessed": self.guessed}
        optional["written"] = self.written
        return json.dumps(fields | {k: v for k, v in optional.items() if v}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = json.loads(data)
        words = None if fields["words"] is None else tuple(starmap(Word, fields["words"]))
        optional = (
            fields.get("text", ""),
            fields.get("language", ""),
            tuple(fields.get("guessed", ())),
            fields.get("written", ""),
        )
        return cls(fields["id"], fields["speaker"], fields["samples"], words, *optional)
