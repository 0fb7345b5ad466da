"""What is known about a stored utterance without reading its audio."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Self

from unistream_jax.audio.timebase import SAMPLE_RATE, frame_count
from unistream_jax.data.utterance import Word
from unistream_jax.labels.timing import Timing


@dataclass(frozen=True, slots=True)
class Label:
    """`words` is None for audio with no word times, and empty for audio with no speech."""

    id: str
    speaker: str
    samples: int
    words: tuple[Word, ...] | None
    untimed_text: str = ""  # The transcript, where `words` is None.
    language: str = ""
    guessed: tuple[int, ...] = ()  # The words whose times no aligner could spell out.
    written: str = ""  # The corpus's own transcript, where its spoken form differs.

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE

    @property
    def frames(self) -> int:
        return frame_count(self.samples)

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words or ()) or self.untimed_text

    def timed(self, words: Sequence[str], timing: Timing) -> Self:
        guessed = tuple(timing.guessed.nonzero()[0].tolist())
        return replace(self, words=timing.words(words), untimed_text="", guessed=guessed)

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
