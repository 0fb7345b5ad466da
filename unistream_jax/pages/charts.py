"""Charts as images inside a page."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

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
    """Axes in rows of `columns`. Draw on them and call `embedded` inside the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The font lacks some scripts.
        rows = -(-count // columns)
        figure = Figure((10, height * rows), layout="constrained")
        yield [figure.add_subplot(rows, columns, n + 1) for n in range(count)]


def embedded(axes: list[Any], description: str, kind: str = "png") -> Markup:
    buffer = io.BytesIO()
    axes[0].figure.savefig(buffer, format=kind, dpi=130)
    return image(buffer.getvalue(), f"image/{kind}", description)
