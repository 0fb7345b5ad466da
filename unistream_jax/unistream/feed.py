"""Builds Uni-Stream's batches from stored latents. Batch `n` depends on `n` alone."""

import functools
import math
import operator
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Float

from unistream_jax.audio.timebase import FRAME_RATE, frames_until
from unistream_jax.data.index import SpeakerIndex
from unistream_jax.data.labels import Label
from unistream_jax.data.packed_source import CHUNK_STEPS, PackedRows, PackedSource, dealt_rows
from unistream_jax.data.packing import Share, plan_rows
from unistream_jax.data.rejections import DataRequirement, Sample
from unistream_jax.data.shards import DataSet, Split
from unistream_jax.errors import NO_TIMESTAMPS, NO_TRANSCRIPT, Rejected, UserError
from unistream_jax.progress import say
from unistream_jax.recipes.experiment import Run
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.text.transcripts import normal_case
from unistream_jax.train.feed import Feed, readers_for
from unistream_jax.unistream.batches import (
    AsrTask,
    Example,
    Rows,
    RowShape,
    TtsTask,
    pack_row,
    stack_rows,
)
from unistream_jax.unistream.layouts import Interleaved, SpecialTokens, Vocabulary

_HEADROOM = 1.04  # Rows of blocks that are planned later may be this much fuller.
_IDS_PER_BLOCK = 1 << 13
_MIN_TTS_DRAWS = 4096
_SHORTEST_STEP_SECONDS = 0.008


def encode_latents(latents: Float[np.ndarray, "frames features"]) -> bytes:
    """Returns the stored form of an utterance's latents, in fp16."""
    return latents.astype("<f2").tobytes()


def read_latents(split: Split, index: int) -> Float[np.ndarray, "frames features"]:
    """Returns each frame's acoustic latent, followed by its semantic feature."""
    stored = np.frombuffer(split.read("latents", index), "<f2")
    return stored.reshape(-1, ACOUSTIC_DIM + SEMANTIC_DIM)


def lay_out(
    task: AsrTask | TtsTask,
    vocab: Vocabulary,
    label: Label,
    voice_frames: int = 0,
    with_text: bool = True,
) -> Interleaved:
    """Returns an utterance's sequence, which may be longer than a row, or raises `Rejected`."""
    if label.words is None:
        raise Rejected(NO_TIMESTAMPS if label.text else NO_TRANSCRIPT)
    encoded = map(vocab.text.encode_word, normal_case([word.text for word in label.words]))
    spoken = [(ids, word.end) for ids, word in zip(encoded, label.words, strict=True) if ids]
    words, frames = [ids for ids, _ in spoken], label.frames
    ends = [frames_until(end, frames) for _, end in spoken]
    if isinstance(task, AsrTask):
        return task.layout.build(vocab.special_tokens, words, ends, frames)
    return task.layout.build(vocab, words, ends, frames, voice_frames, with_text)


def _require_fit(sequence: Interleaved, task: AsrTask | TtsTask) -> None:
    if len(sequence) > task.row_length:
        raise Rejected(f"longer than a row of {task.row_length}")


class _Draw(NamedTuple):
    """An utterance with its random conditions."""

    utterance: int
    label: Label
    voice: int = 0
    voice_frames: range = range(0)
    with_text: bool = True


class _Entry(NamedTuple):
    id: int
    draw: _Draw
    sequence: Interleaved
    needs: RowShape


class RowSource(PackedSource[_Entry]):
    """The packed rows of one task from one split.

    A split with fewer than `min_draws` utterances is planned several times over, so that each
    utterance meets several voice prompts and guidance conditions.
    """

    columns = ("latents",)

    def __init__(
        self,
        split: Split,
        task: AsrTask | TtsTask,
        text: TextTokenizer,
        special_tokens: SpecialTokens,
        seed: int,
        min_draws: int = 0,
        hours: float | None = None,
    ) -> None:
        self._task, self._vocab = task, Vocabulary(special_tokens, text)
        name = f"{split.folder.parent.name}/{split.name}/{type(task).__name__}"
        self._first_id, self._seed, self._min_draws = zlib.crc32(name.encode()), seed, min_draws
        self.shape, self._positions, self._frames = RowShape(task.row_length, 0, 0), 0, 0
        super().__init__(split, seed, hours)
        scale, rows = self.utterances / self.sampled, max(len(self), 1)
        if scale > 1:
            self.shape = RowShape(*(min(int(n * _HEADROOM), task.row_length) for n in self.shape))
        self.padding = 1 - scale * self._positions / task.row_length / rows
        self.seconds_per_row = scale * self._frames / FRAME_RATE / rows
        self.seconds = self.seconds_per_row * len(self) / self._passes

    def _measure(self, rows: list[list[_Entry]]) -> None:
        used = list(map(_used, rows))
        self.shape = RowShape.holding(([each] for each in [self.shape, *used]), self.shape.length)
        self._positions += sum(each.length for each in used)
        self._frames += sum(entry.draw.label.frames for row in rows for entry in row)

    def _fitted(self, rows: list[list[_Entry]]) -> list[list[_Entry]]:
        """Splits each row that has more targets or frames than `shape`."""
        fitted = []
        for row in rows:
            if not any(map(operator.gt, _used(row), self.shape)):
                fitted.append(row)
            elif half := len(row) // 2:
                fitted += self._fitted([row[:half], row[half:]])
            else:
                say(f"warning: {row[0].draw.label.id}: left out, as no row holds so many targets")
        return fitted

    @functools.cached_property
    def _speakers(self) -> SpeakerIndex:
        """The speaker index, cached so that worker processes need not each sort it."""
        return self.split.speakers

    @property
    def _passes(self) -> int:
        return max(1, math.ceil(self._min_draws / self.utterances))

    def _plan(self, labels: dict[int, Label], number: int) -> PackedRows[_Entry]:
        rng = np.random.default_rng([self._seed, self._first_id, number])
        by_speaker: dict[str, list[int]] = defaultdict(list)
        for index, label in labels.items():
            if label.words != ():
                by_speaker[label.speaker].append(index)
        entries, rejections = list[_Entry](), Counter[str]()
        for attempt, index in enumerate([*labels] * self._passes):
            draw = self._draw(index, labels, by_speaker[labels[index].speaker], rng)
            try:
                sequence = self._sequence(draw)
                if 0 < (excess := len(sequence) - self._task.row_length) < len(draw.voice_frames):
                    draw = draw._replace(voice_frames=draw.voice_frames[:-excess])
                    sequence = self._sequence(draw)
                _require_fit(sequence, self._task)
            except Rejected as reason:
                rejections[str(reason)] += attempt < len(labels)
                continue
            identifier = (self._first_id + number * _IDS_PER_BLOCK + len(entries)) % 2**32
            needs = RowShape.needed(sequence, isinstance(self._task, TtsTask))
            entries.append(_Entry(identifier, draw, sequence, needs))
        rows = plan_rows([len(entry.sequence) for entry in entries], self._task.row_length, rng)
        return [[entries[entry] for entry in row] for row in rows], +rejections

    def _draw(
        self, index: int, labels: dict[int, Label], near: list[int], rng: np.random.Generator
    ) -> _Draw:
        """`near` lists the speaker's utterances in this block, which cost nothing to read."""
        task, label = self._task, labels[index]
        if isinstance(task, AsrTask):
            return _Draw(index, label)
        uniform = rng.random()
        if uniform < task.without_voice_and_text + task.without_voice:
            return _Draw(index, label, with_text=uniform >= task.without_voice_and_text)
        alone = not near or labels[near[0]].id == labels[near[-1]].id
        same_speaker = self._speakers.of(index) if alone else near
        for _ in range(16 if len(same_speaker) else 0):
            other = int(same_speaker[rng.integers(len(same_speaker))])
            prompt = labels.get(other) or self.split.labels[other]
            if prompt.id != label.id:  # Its own audio would give the words away.
                longest = task.layout.voice_frames
                frames = int(rng.integers(math.ceil(longest / 4), longest + 1))
                words, total = prompt.words, prompt.frames
                first = frames_until(words[0].start, total) - 1 if words else 0
                return _Draw(index, label, other, range(first, min(first + frames, total)))
        return _Draw(index, label)

    def _sequence(self, draw: _Draw) -> Interleaved:
        conditions = len(draw.voice_frames), draw.with_text
        return lay_out(self._task, self._vocab, draw.label, *conditions)

    def examples(self, row: int, with_voice: bool = True, with_text: bool = True) -> list[Example]:
        """Returns a row's examples. The options drop a condition from each one that has it."""
        examples, (split, entries) = [], self.entries(row)
        for identifier, draw, sequence, _ in entries:
            if not (with_voice and with_text):
                draw = draw._replace(
                    voice_frames=draw.voice_frames if with_voice else range(0),
                    with_text=draw.with_text and with_text,
                )
                sequence = self._sequence(draw)
            voice = None
            if span := draw.voice_frames:
                voice = read_latents(split, draw.voice)[span.start : span.stop]
            speech = read_latents(split, draw.utterance)
            examples.append(Example(identifier, sequence, speech, voice))
        return examples

    def row(self, row: int, shape: RowShape) -> Rows:
        """Returns one packed row, without a batch axis."""
        return pack_row(self.examples(row), shape)


def _used(entries: list[_Entry]) -> RowShape:
    return RowShape.used_by(entry.needs for entry in entries)


class BranchSource(RowSource):
    """A source whose rows hold the same frames under each of the three guidance branches."""

    def row(self, row: int, shape: RowShape) -> Rows:
        branches = (True, True), (False, True), (False, False)
        return stack_rows([pack_row(self.examples(row, *branch), shape) for branch in branches])


def _common_shape(sources: Sequence[RowSource]) -> RowShape:
    return RowShape(*map(int, np.max([source.shape for source in sources], axis=0)))


def training_stream(
    sources: Sequence[RowSource],
    repeats: Sequence[float],
    rows: int,
    seed: int,
    share: Share = Share(),
) -> grain.MapDataset[Rows]:
    """Returns endless batches. Each source's share of the audio is its duration times repeats."""
    shape = _common_shape(sources)
    weights = [r * s.seconds / s.seconds_per_row for s, r in zip(sources, repeats, strict=True)]
    dealt = dealt_rows(sources, weights, rows, seed, share)
    return dealt.map(lambda batch: stack_rows([source.row(row, shape) for source, row in batch]))


def validation_batches(
    sources: Sequence[RowSource], rows: int, count: int, share: Share = Share()
) -> list[Rows]:
    """Returns `count` batches with no row twice. Empty rows pad them where the data runs out."""
    shape = _common_shape(sources)
    listed = [(source, row) for source in sources for row in range(len(source.first_rows))]
    every_row = grain.MapDataset.source(listed).shuffle(0)

    def row(index: int) -> Rows:
        if index >= len(listed):
            return pack_row([], shape)
        source, number = every_row[index]
        return source.row(number, shape)

    return [stack_rows([row(n * rows + i) for i in share.of(rows)]) for n in range(count)]


def row_requirement(
    stage: str, prefix: str, task: AsrTask | TtsTask, vocab: Vocabulary, sample: Sample
) -> DataRequirement:
    """Returns the limits that a task puts on its data, and the overrides that raise them.

    `prefix` starts the names of the task's settings. It is "" where the layout is fixed.
    """
    block_limits = ("max_block_tokens", "max_block_frames") if prefix else ()
    names = [name for name in block_limits if hasattr(task.layout, name)]
    limits = {"row_length": task.row_length}
    limits |= {f"layout.{name}": getattr(task.layout, name) for name in names}

    @functools.cache
    def changed(row_length: int, *values: int) -> Any:
        changes: dict[str, Any] = dict(zip(names, values, strict=True))
        layout: Any = replace(task.layout, **changes)
        return replace(task, row_length=row_length, layout=layout)

    def require(label: Label, *values: int) -> None:
        # A voice prompt is cut to fit, down to one frame.
        _require_fit(lay_out(changed(*values), vocab, label, voice_frames=1), changed(*values))

    overrides = {f"{stage}.{prefix}{name}": value for name, value in limits.items()}
    return DataRequirement(stage, sample, overrides, require)


def _each_task(change: Callable[[Rows], Rows], batch: dict[str, Rows] | Rows) -> Any:
    return change(batch) if isinstance(batch, Rows) else {t: change(x) for t, x in batch.items()}


def for_packed_rows(feed: Feed, sources: Sequence[RowSource]) -> Feed:
    """Returns the feed with the reader and worker settings that suit these sources."""
    return replace(
        feed,
        readers=readers_for(source.split.folder for source in sources),
        shortest_step_seconds=_SHORTEST_STEP_SECONDS,
        chunk_steps=CHUNK_STEPS if any(source.in_blocks for source in sources) else 1,
        shrink=functools.partial(_each_task, Rows.sparse),
        restore=functools.partial(_each_task, Rows.dense),
    )


def task_feed(
    run: Run,
    stage: str,
    tasks: Mapping[str, AsrTask | TtsTask],
    vocab: Vocabulary,
    share: Share,
    validation_count: int,
) -> Feed:
    """Returns a stage's batches, each of which maps a task's name to that task's rows."""
    streams, held_out, report, every_source, seed = {}, {}, {}, [], run.seed(stage)

    def open_sources(task: AsrTask | TtsTask, split: str) -> list[RowSource]:
        draws = _MIN_TTS_DRAWS if isinstance(task, TtsTask) and split == "train" else 0
        return [
            RowSource(data[split], task, vocab.text, vocab.special_tokens, seed, draws, x.hours)
            for x in task.sources
            if split in (data := DataSet(run.output(x.latents))).splits
        ]

    for name, task in tasks.items():
        every_source += (sources := open_sources(task, "train"))
        for source, settings in zip(sources, task.sources, strict=True):
            report[f"{name} from {settings.latents}"] = _report(stage, name, source)
        repeats = [source.repeats for source in task.sources]
        streams[name] = training_stream(sources, repeats, task.rows, seed, share)
        if usable := [source for source in open_sources(task, "validation") if len(source)]:
            held_out[name] = validation_batches(usable, task.rows, validation_count, share)
    training = grain.MapDataset.range(2**31).map(lambda n: {t: x[n] for t, x in streams.items()})
    validation = [dict(zip(held_out, x, strict=True)) for x in zip(*held_out.values(), strict=True)]
    return for_packed_rows(Feed(training, validation, report=report), every_source)


def _report(stage: str, task: str, source: RowSource) -> dict[str, object]:
    if not len(source):
        raise UserError(f"{source.split.folder}: no {task} example is left; {source.rejected}")
    say(
        f"{stage}: {task} has {source.utterances} examples, "
        f"{source.seconds / 3600:.2f} h, {source.padding:.1%} padding; {source.rejected}"
    )
    return {
        "examples": source.utterances,
        "rejected": source.rejections,
        "rejected_among": source.sampled,
        "rows": len(source),
        "padding": source.padding,
    }
