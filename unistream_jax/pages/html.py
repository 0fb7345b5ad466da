"""Pieces of a page. Every value is escaped unless it is already `Markup`, so text stays text."""

import base64
import importlib.resources
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from unistream_jax.audio.files import encode_mp3
from unistream_jax.audio.timebase import Samples
from unistream_jax.folders import has_signature, write_whole

# The page may load nothing and run nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_PAGE = Markup(
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
    '<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
    '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    "<title>{title}</title><style>{style}</style></head>\n<body><h1>{title}</h1>\n{body}\n</body></html>\n"
)


def tag(name: str, *content: Any, kind: str = "") -> Markup:
    opening = Markup('<{} class="{}">' if kind else "<{}>").format(name, kind)
    return opening + Markup("").join(content) + Markup("</{}>").format(name)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header)) if header else ""
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def image(content: bytes, kind: str, description: str) -> Markup:
    return Markup('<img src="{}" alt="{}">').format(_data_url(kind, content), description)


def audio_player(samples: Samples) -> Markup:
    source = _data_url("audio/mpeg", encode_mp3(samples))
    return Markup('<audio controls preload="metadata" src="{}"></audio>').format(source)


def page(title: str, body: Iterable[Markup]) -> bytes:
    style = Markup(importlib.resources.files(__package__).joinpath("page.css").read_text())
    text = _PAGE.format(policy=_POLICY, title=title, style=style, body=Markup("\n").join(body))
    return text.encode(errors="backslashreplace")


def write_page(path: Path, title: str, body: Iterable[Markup]) -> None:
    write_whole(path, page(title, body))


def is_page(path: Path, title: str) -> bool:
    """Returns whether `write_page` wrote this file, with a title that starts with `title`."""
    return has_signature(path, Markup("<title>{}").format(title).encode())
