"""One split's latents as packed rows, planned up front so that a row is an index."""

import math
import zlib
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.timebase import FRAME_RATE, frames_until
from unistream_jax.data.markers import Lexicon, Markers
from unistream_jax.data.packing import plan_rows
from unistream_jax.data.rows import (
    ACOUSTIC_DIM,
    SEMANTIC_DIM,
    Example,
    Rows,
    RowShape,
    pack_row,
    stack_rows,
)
from unistream_jax.data.sequence import Interleaved, Rejected
from unistream_jax.data.shards import Split
from unistream_jax.data.tasks import AsrTask, TtsTask
from unistream_jax.text.tokenizer import TextTokenizer


def encode_latents(latents: Float[np.ndarray, "frames features"]) -> bytes:
    return latents.astype("<f2").tobytes()


def read_latents(split: Split, index: int) -> Float[np.ndarray, "frames features"]:
    stored = np.frombuffer(split.read("latents", index), "<f2")
    return stored.reshape(-1, ACOUSTIC_DIM + SEMANTIC_DIM)


def _subset(split: Split, hours: float, seed: int) -> list[int]:
    order = np.random.default_rng(seed).permutation(len(split))
    elapsed = np.cumsum([split.labels[index].seconds for index in order]) / 3600
    return sorted(order[: np.searchsorted(elapsed, hours) + 1].tolist())


class _Draw(NamedTuple):
    """An utterance with its random conditions."""

    utterance: int
    voice: int = 0
    voice_frames: range = range(0)
    with_text: bool = True


class RowSource:
    """`rejections` counts, by reason, the utterances that the layout cannot use.

    A split with fewer than `min_draws` utterances is planned several times over, so that each
    utterance meets several voice prompts and guidance conditions. `hours` limits it to a
    random part, which is the same for every task.
    """

    def __init__(
        self,
        split: Split,
        task: AsrTask | TtsTask,
        text: TextTokenizer,
        markers: Markers,
        seed: int,
        min_draws: int = 0,
        hours: float | None = None,
    ) -> None:
        self.split, self._task, self._text, self._markers = split, task, text, markers
        name = f"{split.folder.parent.name}/{split.name}/{type(task).__name__}"
        self._first_id = zlib.crc32(name.encode())
        rng = np.random.default_rng([seed, self._first_id])
        self._by_speaker: dict[str, list[int]] = defaultdict(list)
        for index, label in enumerate(split.labels):
            if label.words != ():
                self._by_speaker[label.speaker].append(index)

        self.rejections: Counter[str] = Counter()
        self._draws: list[_Draw] = []
        needs = []
        chosen = _subset(split, hours, seed) if hours else list(range(len(split)))
        self.utterances = len(chosen)
        passes = max(1, math.ceil(min_draws / len(chosen)))
        for attempt, index in enumerate(chosen * passes):
            draw = self._draw(index, rng)
            try:
                needs.append(self._needs(draw))
                self._draws.append(draw)
            except Rejected as reason:
                if attempt < len(chosen):
                    self.rejections[str(reason)] += 1
        self._rows = plan_rows([need.length for need in needs], task.row_length, rng)
        self.shape = RowShape.holding(needs, self._rows, task.row_length)
        self.padding = 1 - sum(need.length for need in needs) / task.row_length / max(len(self), 1)
        frames = sum(split.labels[draw.utterance].frames for draw in self._draws)
        self.seconds_per_row = frames / FRAME_RATE / max(len(self), 1)
        self.seconds = frames / FRAME_RATE / passes

    def __len__(self) -> int:
        return len(self._rows)

    def _draw(self, index: int, rng: np.random.Generator) -> _Draw:
        task, labels = self._task, self.split.labels
        if isinstance(task, AsrTask):
            return _Draw(index)
        chance = rng.random()
        if chance < task.without_voice_and_text + task.without_voice:
            return _Draw(index, with_text=chance >= task.without_voice_and_text)
        same_speaker = self._by_speaker[labels[index].speaker]
        for _ in range(16 if same_speaker else 0):
            other = same_speaker[rng.integers(len(same_speaker))]
            if labels[other].id != labels[index].id:  # Its own audio would give the words away.
                longest = task.layout.voice_frames
                frames = int(rng.integers(math.ceil(longest / 4), longest + 1))
                words, total = labels[other].words, labels[other].frames
                first = frames_until(words[0].start, total) - 1 if words else 0
                return _Draw(index, other, range(first, min(first + frames, total)))
        return _Draw(index)

    def _sequence(self, draw: _Draw) -> Interleaved:
        label = self.split.labels[draw.utterance]
        if label.words is None:
            raise Rejected("no word times" if label.text else "no transcript")
        frames = label.frames
        spoken = [(ids, w.end) for w in label.words if (ids := self._text.encode_word(w.text))]
        words = [ids for ids, _ in spoken]
        ends = [frames_until(end, frames) for _, end in spoken]
        if isinstance(self._task, AsrTask):
            return self._task.layout.build(self._markers, words, ends, frames)
        lexicon, voice_frames = Lexicon(self._markers, self._text), len(draw.voice_frames)
        return self._task.layout.build(lexicon, words, ends, frames, voice_frames, draw.with_text)

    def _needs(self, draw: _Draw) -> RowShape:
        sequence = self._sequence(draw)
        if len(sequence) > self._task.row_length:
            raise Rejected(f"longer than a row of {self._task.row_length}")
        return RowShape.needed(sequence, isinstance(self._task, TtsTask))

    def examples(self, row: int, with_voice: bool = True, with_text: bool = True) -> list[Example]:
        """The options withhold a condition from every example that has it."""
        examples = []
        for index in self._rows[row]:
            draw = self._draws[index]
            draw = draw._replace(
                voice_frames=draw.voice_frames if with_voice else range(0),
                with_text=draw.with_text and with_text,
            )
            voice = None
            if draw.voice_frames:
                voice = read_latents(self.split, draw.voice)[draw.voice_frames]
            speech = read_latents(self.split, draw.utterance)
            identifier = (self._first_id + index) % 2**32
            examples.append(Example(identifier, self._sequence(draw), speech, voice))
        return examples

    def row(self, row: int, shape: RowShape) -> Rows:
        return pack_row(self.examples(row), shape)


class BranchSource(RowSource):
    """A row has a leading axis of the three guidance branches, with the same frames in each."""

    def row(self, row: int, shape: RowShape) -> Rows:
        branches = (True, True), (False, True), (False, False)
        return stack_rows([pack_row(self.examples(row, *branch), shape) for branch in branches])
