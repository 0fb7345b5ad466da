"""Uni-Stream's batch format: each task's settings, and the packed rows that a step sees."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.data.packing import NO_TARGET, plan_rows, scattered
from unistream_jax.errors import UserError
from unistream_jax.schema import require_positive, require_range
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.unistream import layouts
from unistream_jax.unistream.layouts import AsrLayout, Interleaved, Kind, TtsLayout, Vocabulary

_WORDS_PER_SECOND, _TOKENS_PER_WORD = 2.6, 1.2
_MEDIAN_SECONDS, _SHORTEST_SECONDS, _LONGEST_SECONDS = 8.0, 3.0, 30.0
_POSITIONS_PER_SECOND = 30  # No layout needs more.


class Rows(NamedTuple):
    """One task's batch: rows into which whole sequences are packed.

    Attributes:
        tokens: The token at each position. A frame has the placeholder `SpecialTokens.frame`.
        kinds: What each position holds: 0 for a token, 1 for the voice prompt, 2 for speech.
        acoustic: The posterior mean of each frame's acoustic latent.
        semantic: Each frame's semantic feature.
        segments: 1, 2, ... for a row's sequences, and 0 for padding.
        positions: The position within the sequence.
        prefix: The length of the sequence's prefix, which stays visible beside the window.
        examples: The sequence's id, which keys its noise wherever it is packed.
        target_slots: The positions that must predict a token. Only these cost logits.
        targets: The tokens that they must predict.
        target_mask: Which of the target slots are in use.
        frame_slots: The positions of the frames that the diffusion head must predict.
        frame_mask: Which of the frame slots are in use.
        frame_tokens: The token being said as each of those frames ends, or -1.
    """

    tokens: Int[Any, "*rows length"]
    kinds: Int[Any, "*rows length"]
    acoustic: Float[Any, "*rows length acoustic"]
    semantic: Float[Any, "*rows length semantic"]
    segments: Int[Any, "*rows length"]
    positions: Int[Any, "*rows length"]
    prefix: Int[Any, "*rows length"]
    examples: UInt32[Any, "*rows length"]
    target_slots: Int[Any, "*rows targets"]
    targets: Int[Any, "*rows targets"]
    target_mask: Bool[Any, "*rows targets"]
    frame_slots: Int[Any, "*rows frames"]
    frame_mask: Bool[Any, "*rows frames"]
    frame_tokens: Int[Any, "*rows frames"]

    def sparse(self) -> "Rows":
        """Keeps the features of frames alone, in the fp16 that they were stored in."""
        frames = self.kinds != Kind.TOKEN
        acoustic, semantic = (x[frames].astype(np.float16) for x in (self.acoustic, self.semantic))
        return self._replace(acoustic=acoustic, semantic=semantic)

    def dense(self) -> "Rows":
        """Undoes `sparse`."""
        frames = self.kinds != Kind.TOKEN
        acoustic, semantic = (scattered(x, frames) for x in (self.acoustic, self.semantic))
        return self._replace(acoustic=acoustic, semantic=semantic)


class RowShape(NamedTuple):
    """How many positions, supervised tokens and predicted frames a row can hold."""

    length: int
    targets: int
    frames: int

    @classmethod
    def needed(cls, sequence: Interleaved, predicts_frames: bool) -> "RowShape":
        """Returns the smallest shape that holds one sequence."""
        targets = len(sequence) - sequence.targets.count(NO_TARGET)
        return cls(len(sequence), targets, predicts_frames * sequence.kinds.count(Kind.SPEECH))

    @classmethod
    def used_by(cls, needs: Iterable["RowShape"]) -> "RowShape":
        """Returns the sum of some sequences' shapes."""
        return cls(*map(sum, zip((0, 0, 0), *needs, strict=True)))

    @classmethod
    def holding(cls, rows: Iterable[Iterable["RowShape"]], length: int) -> "RowShape":
        """Returns the smallest shape that holds every one of `rows`."""
        _, targets, frames = map(max, zip((0, 0, 0), *map(cls.used_by, rows), strict=True))
        return cls(length, targets, frames)


@dataclass(frozen=True)
class Example:
    """A sequence with its frames, each an acoustic latent followed by a semantic feature."""

    id: int
    sequence: Interleaved
    speech: Float[np.ndarray, "frames features"]
    voice: Float[np.ndarray, "voice_frames features"] | None = None


def pack_row(examples: Sequence[Example], shape: RowShape) -> Rows:
    """Packs one row, without a batch axis. With `shape.frames` 0, no frame is predicted."""
    tokens, kinds, segments, positions, prefix = np.zeros((5, shape.length), np.int32)
    ids = np.zeros(shape.length, np.uint32)
    targets, spoken = np.full((2, shape.length), NO_TARGET, np.int32)
    features = np.zeros((shape.length, ACOUSTIC_DIM + SEMANTIC_DIM), np.float32)
    start = 0
    for segment, example in enumerate(examples, start=1):
        sequence = example.sequence
        span = slice(start, start + len(sequence))
        tokens[span], kinds[span], targets[span] = sequence.tokens, sequence.kinds, sequence.targets
        segments[span], prefix[span], ids[span] = segment, sequence.prefix, example.id
        positions[span] = np.arange(len(sequence))
        features[span][kinds[span] == Kind.SPEECH] = example.speech
        if sequence.spoken:
            spoken[span][kinds[span] == Kind.SPEECH] = sequence.spoken
        if example.voice is not None:
            features[span][kinds[span] == Kind.VOICE] = example.voice
        start = span.stop
    target_slots, target_mask = _listed(targets != NO_TARGET, shape.targets)
    frame_slots, frame_mask = _listed((kinds == Kind.SPEECH) & (shape.frames > 0), shape.frames)
    return Rows(
        tokens=tokens,
        kinds=kinds,
        acoustic=features[:, :ACOUSTIC_DIM],
        semantic=features[:, ACOUSTIC_DIM:],
        segments=segments,
        positions=positions,
        prefix=prefix,
        examples=ids,
        target_slots=target_slots,
        targets=np.where(target_mask, targets[target_slots], 0),
        target_mask=target_mask,
        frame_slots=frame_slots,
        frame_mask=frame_mask,
        frame_tokens=np.where(frame_mask, spoken[frame_slots], NO_TARGET),
    )


def _listed(
    chosen: Bool[np.ndarray, " length"], capacity: int
) -> tuple[Int[np.ndarray, " capacity"], Bool[np.ndarray, " capacity"]]:
    found = np.flatnonzero(chosen)
    slots = np.zeros(capacity, np.int32)
    slots[: len(found)] = found
    return slots, np.arange(capacity) < len(found)


def stack_rows(rows: Sequence[Rows]) -> Rows:
    """Stacks rows along a new first axis."""
    return Rows(*map(np.stack, zip(*rows, strict=True)))


@dataclass(frozen=True)
class Source:
    """A data set of latents for a task. Its share of the task is its duration times `repeats`.

    Attributes:
        latents: The `LatentsStage` that wrote it.
        repeats: Its weight in the mixture.
        hours: Limits it to a random part of this many hours.
    """

    latents: str
    repeats: float = 1.0
    hours: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "repeats", *([] if self.hours is None else ["hours"]))


@dataclass(frozen=True, kw_only=True)
class _Task:
    sources: tuple[Source, ...]
    rows: int
    row_length: int

    def __post_init__(self) -> None:
        require_positive(self, "rows", "row_length")
        if not self.sources:
            raise UserError("a task needs a source")


@dataclass(frozen=True, kw_only=True)
class AsrTask(_Task):
    """A stage's ASR data and batch size.

    Attributes:
        sources: The data sets to mix.
        rows: The batch size in packed rows, over all devices.
        row_length: The number of positions in a row. Longer utterances are rejected.
        layout: How frames and words interleave.
    """

    layout: AsrLayout = AsrLayout()


@dataclass(frozen=True, kw_only=True)
class TtsTask(_Task):
    """A stage's TTS data and batch size.

    Attributes:
        sources: The data sets to mix.
        rows: The batch size in packed rows, over all devices.
        row_length: The number of positions in a row. Longer utterances are rejected.
        layout: How words and frames interleave.
        without_voice: The share of utterances with no voice prompt, for classifier-free guidance.
        without_voice_and_text: The share with neither a voice prompt nor text.
    """

    layout: TtsLayout = layouts.TimeAlignedLayout()
    without_voice: float = 0.1
    without_voice_and_text: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, 0.5, "without_voice", "without_voice_and_text")


def typical_examples(
    layout: AsrLayout | TtsLayout, vocab: Vocabulary, count: int, row_length: int
) -> list[Example]:
    """Returns random clips of 3 to 30 s, like Emilia's, or shorter ones if a row needs that."""
    rng, examples = np.random.default_rng(0), list[Example]()
    shrink = min(1, row_length / _POSITIONS_PER_SECOND / _LONGEST_SECONDS)
    features = rng.normal(size=(512, ACOUSTIC_DIM + SEMANTIC_DIM)).astype(np.float32)
    for index in range(count):
        seconds = rng.lognormal(np.log(_MEDIAN_SECONDS), 0.55)
        seconds = np.clip(seconds, _SHORTEST_SECONDS, _LONGEST_SECONDS)
        spoken = max(1, round(shrink * seconds * _WORDS_PER_SECOND))
        sizes = 1 + (rng.random(spoken) < _TOKENS_PER_WORD - 1)
        words = [rng.integers(vocab.text.size, size=size).tolist() for size in sizes]
        ends = [round((word + 1) * FRAME_RATE / _WORDS_PER_SECOND) for word in range(spoken)]
        if isinstance(layout, AsrLayout):
            sequence = layout.build(vocab.special_tokens, words, ends, ends[-1])
        else:
            voice_frames = int(rng.integers(1, min(layout.voice_frames, row_length // 8) + 1))
            sequence = layout.build(vocab, words, ends, ends[-1], voice_frames)
        speech, voice = (
            features[rng.integers(len(features), size=sequence.kinds.count(kind))]
            for kind in (Kind.SPEECH, Kind.VOICE)
        )
        if len(sequence) <= row_length:
            examples.append(Example(index, sequence, speech, voice))
    return examples


def typical_batch(task: AsrTask | TtsTask, vocab: Vocabulary) -> Rows:
    """Returns a random batch of the task's size, which repeats a few distinct rows."""
    examples = typical_examples(task.layout, vocab, 256, task.row_length)
    rows = packed_batches(examples, 1, task.row_length, isinstance(task, TtsTask))
    chosen = (rows[index % len(rows)] for index in range(task.rows))
    return Rows(*map(np.concatenate, zip(*chosen, strict=True)))


def packed_batches(examples: list[Example], rows: int, row_length: int, tts: bool) -> list[Rows]:
    """Returns as many whole batches as `examples` fill, packed as in training."""
    needs = [RowShape.needed(example.sequence, tts) for example in examples]
    rng = np.random.default_rng(0)
    plan = plan_rows([need.length for need in needs], row_length, rng)
    shape = RowShape.holding(([needs[i] for i in row] for row in plan), row_length)
    packed = [pack_row([examples[i] for i in plan[n]], shape) for n in rng.permutation(len(plan))]
    return [stack_rows(packed[n : n + rows]) for n in range(0, len(packed) - rows + 1, rows)]
