"""`unistream check`: tests that this machine's devices compute right results, and times them.

Each built-in system's module `check` yields its own `checks(size)`, and may yield `timings(size)`.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.mel import HOP, mel_magnitudes
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.compilation import compilation_cache
from unistream_jax.errors import CutOffWarning, first_line
from unistream_jax.layers.attention import attend, packed_visibility
from unistream_jax.layers.execution import AttentionKernel
from unistream_jax.layers.fused_attention import native_kernels, unmet_needs
from unistream_jax.pages.text import text_table
from unistream_jax.progress import say
from unistream_jax.registry import BUILT_IN_SYSTEMS, system_module
from unistream_jax.serving.tts import TtsModel
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.weights.model_folder import ModelFolder

Size = Literal["toy", "1.5b"]
NOISE = np.random.default_rng(0).normal(0, 0.05, 3 * SAMPLE_RATE).astype(np.float32)
# Rounding to bf16 alone gives about 0.005. TF32 in place of fp32 would give over 1e-4.
BF16_ERROR, FP32_ERROR = 0.02, 2e-5


class Check(NamedTuple):
    """One figure to measure. It fails above its limit; a timing has none."""

    name: str
    measure: Callable[[], float]
    limit: float | None = None
    unit: str = "relative error"


@dataclass(frozen=True)
class Row:
    """The outcome of a check."""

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


@compilation_cache()
def run_checks(size: Size) -> list[Row]:
    """Runs every check, and then every timing. One that raises has failed, and the rest go on."""
    rows = []
    for name, measure, limit, unit in _checks(size):
        say(f"check: {name}")
        try:
            with warnings.catch_warnings(category=CutOffWarning, action="ignore"):
                rows.append(Row(name, measure(), unit, limit))
        except Exception as error:  # Drivers and compilers fail in many ways.
            cause = f"{type(error).__name__}: {first_line(error)}"
            rows.append(Row(name, None, unit, limit, cause))
    return rows


def _checks(size: Size) -> Iterator[Check]:
    length, head_dim = (256, 64) if size == "toy" else (1152, 128)
    queries = jnp.zeros((1, 1, length, head_dim), jnp.bfloat16)
    for kernel in native_kernels(jax.default_backend()):
        for rows, windowed in (("packed rows", False), ("sliding window", True)):
            if not unmet_needs(kernel, queries, windowed):
                measure = functools.partial(_attention_error, kernel, windowed, length, head_dim)
                yield Check(f"{kernel} attention, {rows}", measure, BF16_ERROR)
    yield Check("mel frames against float64", _mel_error, FP32_ERROR)
    systems = [system_module(name, "check") for name in BUILT_IN_SYSTEMS]
    for kind, system in itertools.product(("checks", "timings"), systems):
        yield from getattr(system, kind, lambda _: ())(size)


def machine() -> str:
    """Returns the devices and JAX's version, in words."""
    devices = jax.local_devices()
    return f"{len(devices)} x {devices[0].device_kind}, JAX {jax.__version__}"


def table(rows: Sequence[Row]) -> str:
    """Returns the outcomes as text."""

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}" if value < 1000 else f"{value:,.0f}"

    def cells(row: Row) -> list[str]:
        result = "FAILED" if row.failed else "" if row.limit is None else "ok"
        return [row.name, number(row.value), row.unit, number(row.limit), result, row.error]

    header = ["check", "value", "unit", "limit", "result", "error" * any(x.error for x in rows)]
    return f"{machine()}\n\n{text_table(header, map(cells, rows))}"


def random_model(config: Any, table_rows: int | None = None) -> ModelFolder:
    """Returns a model with random weights for a system's config. It knows "one two three"."""
    text = TextTokenizer.train(("one", "two", "three"), 280)
    return ModelFolder.random(vars(config), text, table_rows)


def relative_error(found: PyTree, expected: PyTree) -> float:
    """Returns the largest relative error in norm among the arrays. It is NaN if any value is."""

    def error(actual: np.ndarray, wanted: np.ndarray) -> float:
        if np.shape(actual) != np.shape(wanted):
            return np.inf
        actual, wanted = np.asarray(actual, np.float64), np.asarray(wanted, np.float64)
        return float(np.linalg.norm(actual - wanted) / np.linalg.norm(wanted))

    return float(np.max(jax.tree.leaves(jax.tree.map(error, found, expected))))


def streaming_tts_error(model: TtsModel, voice: tuple[np.ndarray, int] | None) -> float:
    """Returns the error of the speech for a text in chunks, against that for the whole text."""
    session = model.speak(voice)
    chunks = [*session.feed("one tw"), *session.feed("o three"), *session.close()]
    return relative_error(np.concatenate(chunks), model.synthesize("one two three", voice))


def _attention_error(kernel: AttentionKernel, windowed: bool, length: int, head_dim: int) -> float:
    """Compares a fused kernel's output and gradients in bf16 with plain attention's in fp32."""
    rng, places = np.random.default_rng(0), np.arange(length)
    starts = np.sort(rng.integers(length, size=(2, 4))) * (np.arange(4) > 0)
    segments = (places[:, None] >= starts[:, None]).sum(axis=-1)
    positions, window = jnp.array(places - np.take_along_axis(starts, segments - 1, 1)), length // 8
    ids = jnp.array(segments)
    mask = packed_visibility(positions, ids, 9 * ids, window if windowed else length)
    heads = [rng.normal(size=(2, n, length, head_dim)).astype(jnp.bfloat16) for n in (6, 6, 2, 2)]

    def loss(heads: list[jax.Array], kernel: AttentionKernel) -> tuple[jax.Array, jax.Array]:
        queries, others, keys, values = heads
        capped = jnp.where((positions > 9 * segments + window)[:, None, :, None], others, queries)
        result = attend(queries, capped if windowed else None, keys, values, mask, kernel)
        return jnp.sin(result.astype(jnp.float32)).sum(), result

    def run(kernel: AttentionKernel, dtype: str) -> PyTree:
        inputs = [x.astype(dtype) for x in heads]
        gradients, result = jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)(inputs, kernel)
        return result, gradients[0] + gradients[1], *gradients[2:]

    found = run(kernel, "bfloat16")
    with jax.default_matmul_precision("highest"):
        return relative_error(found, run("xla", "float32"))


def _mel_error() -> float:
    """Compares mel frames computed on the device with NumPy's in float64."""
    samples = NOISE[: 100 * HOP]
    return relative_error(jax.jit(mel_magnitudes)(samples), mel_magnitudes(np.float64(samples)))
