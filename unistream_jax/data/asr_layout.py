"""Streaming ASR: blocks of frames, each followed by the words that ended in it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from unistream_jax.data.markers import Markers
from unistream_jax.data.sequence import Interleaved, Kind, Rejected
from unistream_jax.schema import require_positive, require_range


@dataclass(frozen=True)
class AsrLayout:
    """Step `k` owns the words that end in frames `k * frames + 1 .. (k + 1) * frames`.

    The audio runs `lookahead` frames ahead of that. The last step has fewer frames than it is due,
    perhaps none; it is marked, and owns all remaining words.
    """

    frames: int = 4
    lookahead: int = 3
    max_block_tokens: int = 32
    window: int = 2048

    def __post_init__(self) -> None:
        require_positive(self, "frames", "max_block_tokens", "window")
        require_range(self, 0, 1024, "lookahead")

    def frames_due(self, step: int) -> int:
        return self.frames + (self.lookahead if step == 0 else 0)

    def is_last(self, step: int, frames: int) -> bool:
        return frames < self.frames_due(step)

    def add_audio(self, out: Interleaved, markers: Markers, step: int, frames: int) -> Interleaved:
        """Everything that the model reads before it writes step `step`'s words."""
        if step == 0:
            out.add([markers.asr_task]).prefix = 1
        out.add([markers.listen_start]).add([markers.frame] * frames, Kind.SPEECH)
        return out.add([markers.input_end if self.is_last(step, frames) else markers.listen_end])

    def terminator(self, markers: Markers, step: int, frames: int) -> int:
        """The token that follows a step's words."""
        return markers.eos if self.is_last(step, frames) else markers.chunk_end

    def build(
        self, markers: Markers, words: Sequence[Sequence[int]], ends: Sequence[int], frames: int
    ) -> Interleaved:
        """`ends[i]` is the number of frames that must be read to hear all of word `i`."""
        out, word = Interleaved(), 0
        for step in itertools.count():
            count = min(frames, self.frames_due(step))
            frames -= count
            last = self.is_last(step, count)
            text: list[int] = []
            while word < len(words) and (last or ends[word] <= (step + 1) * self.frames):
                text += words[word]
                word += 1
            if len(text) > self.max_block_tokens:
                raise Rejected(f"a block has over {self.max_block_tokens} tokens")
            self.add_audio(out, markers, step, count)
            out.add([*text, self.terminator(markers, step, count)], supervised=True)
            if last:
                break
        return out
