"""From stored latents to Uni-Stream's batches. Batch `n` depends on `n` alone."""

import functools
import math
import operator
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Float, PyTree

from unistream_jax.audio.timebase import FRAME_RATE, Samples, frames_until
from unistream_jax.data import costs
from unistream_jax.data.index import SpeakerIndex
from unistream_jax.data.labels import Label
from unistream_jax.data.packed_source import (
    _ENDLESS,
    CHUNK_STEPS,
    PackedSource,
    Plan,
    dealt_rows,
)
from unistream_jax.data.packing import plan_rows
from unistream_jax.data.rejections import DataRequirement, Sample
from unistream_jax.data.shards import DataSet, Split
from unistream_jax.data.share import Share
from unistream_jax.errors import NO_TIMESTAMPS, NO_TRANSCRIPT, CutOffWarning, Rejected, UserError
from unistream_jax.progress import say
from unistream_jax.recipes.experiment import Run
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.text.casing import normal_case
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.text.words import MAX_WORD_CHARACTERS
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
from unistream_jax.unistream.session import StreamingModel
from unistream_jax.weights.model_folder import ModelFolder

_HEADROOM = 1.04  # For blocks that are not counted, over the fullest row of those that are.
_IDS_PER_BLOCK = 1 << 13


def encode_latents(latents: Float[np.ndarray, "frames features"]) -> bytes:
    return latents.astype("<f2").tobytes()


def read_latents(split: Split, index: int) -> Float[np.ndarray, "frames features"]:
    stored = np.frombuffer(split.read("latents", index), "<f2")
    return stored.reshape(-1, ACOUSTIC_DIM + SEMANTIC_DIM)


def lay_out(
    task: AsrTask | TtsTask,
    vocab: Vocabulary,
    label: Label,
    voice_frames: int = 0,
    with_text: bool = True,
) -> Interleaved:
    """An utterance's sequence, which may be longer than a row. Raises `Rejected`."""
    if label.words is None:
        raise Rejected(NO_TIMESTAMPS if label.text else NO_TRANSCRIPT)
    encoded = map(vocab.text.encode_word, normal_case([word.text for word in label.words]))
    spoken = [(ids, word.end) for ids, word in zip(encoded, label.words, strict=True) if ids]
    words, frames = [ids for ids, _ in spoken], label.frames
    ends = [frames_until(end, frames) for _, end in spoken]
    if isinstance(task, AsrTask):
        return task.layout.build(vocab.special_tokens, words, ends, frames)
    return task.layout.build(vocab, words, ends, frames, voice_frames, with_text)


def require_fit(sequence: Interleaved, task: AsrTask | TtsTask) -> None:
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
    """A split with fewer than `min_draws` utterances is planned several times over, so that each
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
        self._task, self._lexicon = task, Vocabulary(special_tokens, text)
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
        """A row with more targets or frames than `shape` becomes two."""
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
        """Kept here, so that worker processes get the table and need not each sort the index."""
        return self.split.speakers

    @property
    def _passes(self) -> int:
        return max(1, math.ceil(self._min_draws / self.utterances))

    def _plan(self, labels: dict[int, Label], number: int) -> Plan[_Entry]:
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
                require_fit(sequence, self._task)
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
        chance = rng.random()
        if chance < task.without_voice_and_text + task.without_voice:
            return _Draw(index, label, with_text=chance >= task.without_voice_and_text)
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
        return lay_out(self._task, self._lexicon, draw.label, *conditions)

    def examples(self, row: int, with_voice: bool = True, with_text: bool = True) -> list[Example]:
        """The options withhold a condition from every example that has it."""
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
        return pack_row(self.examples(row), shape)


def _used(entries: list[_Entry]) -> RowShape:
    return RowShape.used_by(entry.needs for entry in entries)


class BranchSource(RowSource):
    """A row has a leading axis of the three guidance branches, with the same frames in each."""

    def row(self, row: int, shape: RowShape) -> Rows:
        branches = (True, True), (False, True), (False, False)
        return stack_rows([pack_row(self.examples(row, *branch), shape) for branch in branches])


Batch = dict[str, Rows]


def common_shape(sources: Sequence[RowSource]) -> RowShape:
    return RowShape(*map(int, np.max([source.shape for source in sources], axis=0)))


def training_stream(
    sources: Sequence[RowSource],
    repeats: Sequence[float],
    rows: int,
    seed: int,
    share: Share = Share(),
) -> grain.MapDataset[Rows]:
    """Endless batches in which each source's part of the audio is its duration times repeats."""
    shape = common_shape(sources)
    weights = [r * s.seconds / s.seconds_per_row for s, r in zip(sources, repeats, strict=True)]
    dealt = dealt_rows(sources, weights, rows, seed, share)
    return dealt.map(lambda batch: stack_rows([source.row(row, shape) for source, row in batch]))


def validation_batches(
    sources: Sequence[RowSource], rows: int, count: int, share: Share = Share()
) -> list[Rows]:
    """`count` batches that hold no row twice; empty rows fill them where the data runs out."""
    shape = common_shape(sources)
    listed = [(source, row) for source in sources for row in range(len(source.first_rows))]
    every_row = grain.MapDataset.source(listed).shuffle(0)

    def row(index: int) -> Rows:
        if index >= len(listed):
            return pack_row([], shape)
        source, number = every_row[index]
        return source.row(number, shape)

    return [stack_rows([row(n * rows + i) for i in share.of(rows)]) for n in range(count)]


def each_task(change: Callable[[Rows], Rows], batch: Batch | Rows) -> Batch | Rows:
    return change(batch) if isinstance(batch, Rows) else {t: change(x) for t, x in batch.items()}


def join_tasks(streams: Mapping[str, grain.MapDataset[Rows]]) -> grain.MapDataset[Batch]:
    """Each batch holds every task's own rows, so that heads and teachers see only theirs."""
    return _ENDLESS.map(lambda n: {task: stream[n] for task, stream in streams.items()})


_MIN_TTS_DRAWS = 4096
_PREVIEW_PARAMETERS = 100e6  # A second copy of a larger model might not fit beside the training.
_SHORTEST_STEP_SECONDS = 0.008


def input_seconds(tasks: Mapping[str, AsrTask | TtsTask]) -> float:
    """The CPU time that one whole batch of these tasks takes to build."""
    return costs.PACKED_POSITION * sum(task.rows * task.row_length for task in tasks.values())


def row_demand(
    stage: str, prefix: str, task: AsrTask | TtsTask, vocab: Vocabulary, sample: Sample
) -> DataRequirement:
    """`prefix` starts the names of the task's settings. It is "" where the layout is given."""
    block_limits = ("max_block_tokens", "max_block_frames") if prefix else ()
    names = [name for name in block_limits if hasattr(task.layout, name)]

    @functools.cache
    def changed(row_length: int, *values: int) -> Any:
        changes: dict[str, Any] = dict(zip(names, values, strict=True))
        layout: Any = replace(task.layout, **changes)
        return replace(task, row_length=row_length, layout=layout)

    def require(label: Label, *values: int) -> None:
        # A voice prompt is cut to fit, down to one frame.
        require_fit(lay_out(changed(*values), vocab, label, voice_frames=1), changed(*values))

    limits = {"row_length": task.row_length} | {
        f"layout.{n}": getattr(task.layout, n) for n in names
    }
    return DataRequirement(
        stage, sample, {f"{stage}.{prefix}{n}": x for n, x in limits.items()}, require
    )


def feed_of_rows(feed: Feed, sources: Sequence[RowSource]) -> Feed:
    """With the readers and the workers' settings that suit packed rows from these sources."""
    return replace(
        feed,
        readers=readers_for(source.split.folder for source in sources),
        shortest_step_seconds=_SHORTEST_STEP_SECONDS,
        chunk_steps=CHUNK_STEPS if any(source.in_blocks for source in sources) else 1,
        shrink=functools.partial(each_task, Rows.sparse),
        restore=functools.partial(each_task, Rows.dense),
    )


@dataclass(frozen=True)
class UniStreamFeeder:
    run: Run
    stage: str
    tasks: Mapping[str, AsrTask | TtsTask]
    start: ModelFolder

    def feed(self, share: Share, held_out_batches: int, previews: bool) -> Feed:
        streams, held_out, report, every_source = {}, {}, {}, []
        for name, task in self.tasks.items():
            sources = self._sources(task, "train")
            every_source += sources
            for source, settings in zip(sources, task.sources, strict=True):
                report[f"{name} from {settings.latents}"] = self._report(name, source)
            repeats, seed = [source.repeats for source in task.sources], self.run.seed(self.stage)
            streams[name] = training_stream(sources, repeats, task.rows, seed, share)
            if usable := [source for source in self._sources(task, "validation") if len(source)]:
                held_out[name] = validation_batches(usable, task.rows, held_out_batches, share)
        validation = [
            dict(zip(held_out, b, strict=True)) for b in zip(*held_out.values(), strict=True)
        ]
        small = sum(map(math.prod, self.start.config.shapes().values())) < _PREVIEW_PARAMETERS
        preview = self._preview if previews and small and "tts" in self.tasks else None
        feed = Feed(join_tasks(streams), validation, preview, report=report)
        return feed_of_rows(feed, every_source)

    def _preview(self, params: PyTree) -> dict[str, Samples]:
        labels = DataSet(self.run.output(self.tasks["tts"].sources[0].latents))["train"].labels
        text = next(label.text for label in labels if label.words)
        words = [x for x in normal_case(text.split())[:8] if len(x) <= MAX_WORD_CHARACTERS]
        folder = replace(self.start, params=self.start.params | {"unistream": params})
        with warnings.catch_warnings(category=CutOffWarning, action="ignore"):
            return {"speech": StreamingModel(folder).synthesize(" ".join(words))}

    def _sources(self, task: AsrTask | TtsTask, split: str) -> list[RowSource]:
        assert self.start.config.unistream is not None
        special_tokens, seed = self.start.config.unistream.special_tokens, self.run.seed(self.stage)
        min_draws = _MIN_TTS_DRAWS if isinstance(task, TtsTask) and split == "train" else 0
        return [
            RowSource(
                data[split], task, self.start.text, special_tokens, seed, min_draws, source.hours
            )
            for source in task.sources
            if split in (data := DataSet(self.run.output(source.latents))).splits
        ]

    def _report(self, task: str, source: RowSource) -> dict[str, object]:
        if not len(source):
            raise UserError(f"{source.split.folder}: no {task} example is left; {source.rejected}")
        say(
            f"{self.stage}: {task} has {source.utterances} examples, "
            f"{source.seconds / 3600:.2f} h, {source.padding:.1%} padding; {source.rejected}"
        )
        return {
            "examples": source.utterances,
            "rejected": source.rejections,
            "rejected_among": source.sampled,
            "rows": len(source),
            "padding": source.padding,
        }
