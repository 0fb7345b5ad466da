"""The model and the utterances that every variant of the train benchmark gets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.batches import Example, Rows, packed_batches, typical_examples
from unistream_jax.unistream.layouts import AsrLayout, TimeAlignedLayout, Vocabulary
from unistream_jax.unistream.model import HeadConfig, UniStreamConfig
from unistream_jax.unistream.presets import PRESETS

# `reduced` has the 1.5B's proportions at a size that a CPU can time.
SIZES = PRESETS | {
    "reduced": UniStreamConfig(
        TransformerConfig(6, 256, heads=4, kv_heads=2, hidden=1472), HeadConfig(256, 768, layers=1)
    ).for_text_tokens(8181)
}
# Each stage's tasks, and which of them have a teacher.
STAGES = {
    "asr": (["asr"], []),
    "tts": (["tts"], []),
    "supervised": (["asr", "tts"], []),
    "tts_teacher": (["asr", "tts"], ["tts"]),
    "both_teachers": (["asr", "tts"], ["asr", "tts"]),
}
LAYOUTS = {"asr": AsrLayout(), "tts": TimeAlignedLayout()}
LATENT_NOISE, DRAWS = 0.625, 4
_SMALLEST_POOL = 2000  # Packing is planned over many more utterances than are timed, as in a run.


class Variant(NamedTuple):
    """One implementation, ready to be timed."""

    step: Callable[[int], None]
    wait: Callable[[], object]
    device: str
    positions: int  # Tokens and padding, over all steps.
    peak_bytes: Callable[[], int | None]  # Of the accelerator.
    seconds_at_peak: float | None = None  # What the useful FLOPs would take at the device's limit.


@dataclass(frozen=True)
class Workload:
    preset: str
    rows: int
    row_length: int
    steps: int
    precision: str = "auto"  # Of both sides: bfloat16 on an accelerator, and float32 on a CPU.

    @property
    def network(self) -> UniStreamConfig:
        return SIZES[self.preset]

    @functools.cache  # noqa: B019 (a process has one workload)
    def task(self, name: str) -> tuple[list[Example], list[Rows]]:
        """Returns the utterances of all steps, and the same ones packed into batches."""
        special_tokens = self.network.special_tokens
        vocab = Vocabulary(special_tokens, TextTokenizer.of_size(special_tokens.eos))
        count = max(_SMALLEST_POOL, self.steps * self.rows * max(10, self.row_length // 80))
        pool = typical_examples(LAYOUTS[name], vocab, count, self.row_length)
        batches = packed_batches(pool, self.rows, self.row_length, name == "tts")[: self.steps]
        used = {int(i) for rows in batches for i in np.unique(rows.examples[rows.segments > 0])}
        return [example for example in pool if example.id in used], batches

    def tokens(self, stage: str) -> int:
        return sum(len(x.sequence) for task in STAGES[stage][0] for x in self.task(task)[0])
