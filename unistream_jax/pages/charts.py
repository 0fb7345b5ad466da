"""Charts as images inside a page."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from unistream_jax.audio.mel import MEL_RATE, clip_mel_magnitudes, compress
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.pages.html import image

_STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a transcript is no formula.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
}


@contextlib.contextmanager
def panels(count: int, height: float = 2.6, columns: int = 3) -> Iterator[list[Any]]:
    """Yields axes in rows of `columns`. Draw on them and call `embedded` inside the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The font lacks some scripts.
        rows = -(-count // columns)
        figure = Figure((10, height * rows), layout="constrained")
        yield [figure.add_subplot(rows, columns, n + 1) for n in range(count)]


def embedded(axes: list[Any], description: str, kind: str = "png") -> Markup:
    """Returns the figure that holds these axes as an inline image."""
    buffer = io.BytesIO()
    axes[0].figure.savefig(buffer, format=kind, dpi=130)
    return image(buffer.getvalue(), f"image/{kind}", description)


def spectrogram(samples: Samples, words: Sequence[tuple[str, float, float]] = ()) -> Markup:
    """Draws up to 30 s of log-mel frames, with each word over its timestamps."""
    log_mel = compress(clip_mel_magnitudes(samples[: 30 * SAMPLE_RATE]))
    seconds = len(log_mel) / MEL_RATE
    with panels(1, 1.5, columns=1) as (axes,):
        axes.imshow(log_mel.T, "magma", aspect="auto", origin="lower", extent=(0, seconds, 0, 1))
        for n, (text, start, end) in enumerate(word for word in words if word[1] < seconds):
            axes.vlines([start, end], 0, 1, "white", linewidth=0.5, alpha=0.7)
            height = 1.03 + 0.16 * (n % 2) * (len(words) > 14)
            axes.text((start + end) / 2, height, text[:24], ha="center", size=7)
        axes.set(yticks=[], xlim=(0, seconds), ylim=(0, 1))
        axes.xaxis.set_major_formatter("{x:g} s")
        return embedded([axes], "Spectrogram", "jpeg")
