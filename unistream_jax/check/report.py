"""Runs every check and timing, and sets them in one table."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.check import results
from unistream_jax.errors import CutOffWarning, first_line
from unistream_jax.layers.fused_attention import native_kernels, unmet_needs
from unistream_jax.progress import say
from unistream_jax.unistream import check
from unistream_jax.unistream import check as stage_two

Size = Literal["toy", "1.5b"]
_ERROR = "relative error"
# Rounding to bf16 alone gives about 0.005. TF32 in place of fp32 would give over 1e-4.
_BF16_ERROR, _FP32_ERROR = 0.02, 2e-5


@dataclass(frozen=True)
class Row:
    name: str
    value: float | None = None
    unit: str = ""
    limit: float | None = None
    error: str = ""  # What kept it from running.

    @property
    def failed(self) -> bool:
        if self.value is None or self.limit is None:
            return bool(self.error)
        return not self.value <= self.limit


class _Check(NamedTuple):
    name: str
    measure: Callable[[], float]
    unit: str
    limit: float | None = None


def run_checks(size: Size) -> list[Row]:
    """One that raises has failed, and the rest still run."""
    rows = []
    for name, measure, unit, limit in itertools.chain(_result_checks(size), _timings(size)):
        say(f"check: {name}")
        try:
            with warnings.catch_warnings(category=CutOffWarning, action="ignore"):
                rows.append(Row(name, measure(), unit, limit))
        except Exception as error:  # Drivers and compilers fail in many ways.
            rows.append(
                Row(name, None, unit, limit, f"{type(error).__name__}: {first_line(error)}")
            )
    return rows


def _result_checks(size: Size) -> Iterator[_Check]:
    devices, partial = jax.local_devices(), functools.partial
    length, head_dim = (256, 64) if size == "toy" else (1152, 128)
    queries = jnp.zeros((1, 1, length, head_dim), jnp.bfloat16)
    for kernel in native_kernels(jax.default_backend()):
        for rows, windowed in (("packed rows", False), ("sliding window", True)):
            if not unmet_needs(kernel, queries, windowed):
                measure = partial(results.attention_error, kernel, windowed, length, head_dim)
                yield _Check(f"{kernel} attention, {rows}", measure, _ERROR, _BF16_ERROR)
    yield _Check("mel frames against float64", results.mel_error, _ERROR, _FP32_ERROR)
    if len(devices) > 1:
        measure = partial(results.step_error, "float32", devices)
        yield _Check(f"step on {len(devices)} devices against one", measure, _ERROR, 1e-4)
    measure = partial(results.step_error, "bfloat16", devices)
    yield _Check("bf16 step against fp32", measure, _ERROR, _BF16_ERROR)
    name = f"toy model's loss after {results.TRAINING_STEPS} steps"
    yield _Check(name, partial(results.remaining_loss, devices), "of the first", 0.6)
    yield _Check("Uni-Stream ASR, pieces against whole", results.asr_error, "mismatches", 0)
    yield _Check("Uni-Stream TTS, pieces against whole", results.tts_error, _ERROR, _FP32_ERROR)
    yield _Check("FlashTTS, pieces against whole", results.flashtts_error, _ERROR, _FP32_ERROR)
    yield _Check("CycleCodec, bf16 against fp32", results.codec_error, _ERROR, 0.05)


def _timings(size: Size) -> Iterator[_Check]:
    """Each is measured before the next is asked for. After a failure, its other figures go."""
    config, length = (stage_two.paper_model(), None)
    if size == "toy":
        config, length = results.TOY, results.ROW_LENGTH
    step = functools.cache(lambda: stage_two.time_step(config, length))
    frame = functools.cache(lambda: check.time_frame(config))
    yield _Check(f"{size} train step", lambda: 1000 * step().seconds, "ms")
    if step.cache_info().currsize:
        lora = " with LoRA, to fit" * step().lora
        yield _Check(f"{size} train step{lora}", lambda: 100 * step().mfu, "% MFU")
        yield _Check(f"{size} first train step", lambda: step().first_seconds, "s")
    yield _Check(f"{size} TTS frame", frame, "ms")
    if frame.cache_info().currsize:
        yield _Check(f"{size} TTS", lambda: frame() * FRAME_RATE / 1000, "real-time factor")


def machine() -> str:
    devices = jax.local_devices()
    return f"{len(devices)} x {devices[0].device_kind}, JAX {jax.__version__}"


def table(rows: Sequence[Row]) -> str:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}" if value < 1000 else f"{value:,.0f}"

    cells = [("check", "value", "unit", "limit", "result")]
    for row in rows:
        verdict = "FAILED" if row.failed else "" if row.limit is None else "ok"
        cells.append(
            (row.name, number(row.value), row.unit, number(row.limit), f"{verdict} {row.error}")
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
    return "\n".join([machine(), "", *lines])
