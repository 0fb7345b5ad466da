"""Made-up utterances with the statistics of English speech, for plans and benchmarks."""

import numpy as np

from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.markers import Lexicon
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
from unistream_jax.data.sequence import Kind
from unistream_jax.data.tasks import AsrTask, TtsTask
from unistream_jax.data.tts_layouts import TtsLayout

_WORDS_PER_SECOND, _TOKENS_PER_WORD = 2.6, 1.2
_MEDIAN_SECONDS, _SHORTEST_SECONDS, _LONGEST_SECONDS = 8.0, 3.0, 30.0
_POSITIONS_PER_SECOND = 30  # No layout needs more.


def typical_examples(
    layout: AsrLayout | TtsLayout, lexicon: Lexicon, count: int, row_length: int
) -> list[Example]:
    """Clips of 3 to 30 s, like Emilia's; shorter ones where a row cannot hold those."""
    rng, examples = np.random.default_rng(0), list[Example]()
    shrink = min(1, row_length / _POSITIONS_PER_SECOND / _LONGEST_SECONDS)
    features = rng.normal(size=(512, ACOUSTIC_DIM + SEMANTIC_DIM)).astype(np.float32)
    for index in range(count):
        seconds = np.clip(
            rng.lognormal(np.log(_MEDIAN_SECONDS), 0.55), _SHORTEST_SECONDS, _LONGEST_SECONDS
        )
        spoken = max(1, round(shrink * seconds * _WORDS_PER_SECOND))
        sizes = 1 + (rng.random(spoken) < _TOKENS_PER_WORD - 1)
        words = [rng.integers(lexicon.text.size, size=size).tolist() for size in sizes]
        ends = [round((word + 1) * FRAME_RATE / _WORDS_PER_SECOND) for word in range(spoken)]
        if isinstance(layout, AsrLayout):
            sequence = layout.build(lexicon.markers, words, ends, ends[-1])
        else:
            voice_frames = int(rng.integers(1, min(layout.voice_frames, row_length // 8) + 1))
            sequence = layout.build(lexicon, words, ends, ends[-1], voice_frames)
        speech, voice = (
            features[rng.integers(len(features), size=sequence.kinds.count(kind))]
            for kind in (Kind.SPEECH, Kind.VOICE)
        )
        if len(sequence) <= row_length:
            examples.append(Example(index, sequence, speech, voice))
    return examples


def typical_batch(task: AsrTask | TtsTask, lexicon: Lexicon) -> Rows:
    """A batch of the task's size, which repeats a few distinct rows."""
    examples = typical_examples(task.layout, lexicon, 256, task.row_length)
    rows = packed_batches(examples, 1, task.row_length, isinstance(task, TtsTask))
    return Rows(
        *(
            np.concatenate([parts[i % len(parts)] for i in range(task.rows)])
            for parts in zip(*rows, strict=True)
        )
    )


def packed_batches(examples: list[Example], rows: int, row_length: int, tts: bool) -> list[Rows]:
    """As many whole batches as `examples` fill, packed as in training."""
    needs = [RowShape.needed(example.sequence, tts) for example in examples]
    rng = np.random.default_rng(0)
    plan = plan_rows([need.length for need in needs], row_length, rng)
    shape = RowShape.holding(([needs[i] for i in row] for row in plan), row_length)
    packed = [
        pack_row([examples[i] for i in plan[row]], shape) for row in rng.permutation(len(plan))
    ]
    return [stack_rows(packed[n : n + rows]) for n in range(0, len(packed) - rows + 1, rows)]
