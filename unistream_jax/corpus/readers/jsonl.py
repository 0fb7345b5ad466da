"""Manifests with a JSON object for each utterance."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unistream_jax.corpus.readers.audio_index import AudioFinder
from unistream_jax.corpus.readers.json_stream import json_records
from unistream_jax.corpus.readers.manifests import find_manifests, read_each
from unistream_jax.corpus.readers.rows import TEXT, as_row, listed_utterance
from unistream_jax.corpus.readers.split_names import Items, with_splits
from unistream_jax.corpus.readers.text_files import each
from unistream_jax.data.utterance import Utterance
from unistream_jax.errors import UserError


@with_splits
def read_jsonl(source: Path) -> Items:
    """Audio paths start at the manifest's folder. A line with no transcript has an empty `text`."""
    manifests = find_manifests(source, "jsonl", "nemo", "emilia")
    return read_each(source, manifests, lambda path: jsonl_utterances(path, needs_text=True))


def jsonl_utterances(manifest: Path, look_above: bool = False, needs_text: bool = False) -> Items:
    find = AudioFinder(manifest, look_above)

    def utterance(fields: dict[str, Any]) -> Iterator[Utterance]:
        item = listed_utterance(row := as_row(fields), find)
        if needs_text and not item.text and row.keys().isdisjoint(TEXT):
            raise UserError("text: Field required")
        yield item

    return each(json_records(manifest), utterance)
