"""Emilia: JSON lines beside folders of MP3s, or WebDataset tars of `<key>.mp3` and `<key>.json`."""

from pathlib import Path

from unistream_jax.corpus.readers.audio_index import list_files
from unistream_jax.corpus.readers.jsonl import jsonl_utterances
from unistream_jax.corpus.readers.manifests import read_each
from unistream_jax.corpus.readers.split_names import Items, with_splits
from unistream_jax.corpus.readers.webdataset import tar_utterances


@with_splits
def read_emilia(source: Path) -> Items:
    """`source` is one such file, or any folder above them."""

    def read(path: Path) -> Items:
        is_tar = path.suffix.lower() == ".tar"
        return tar_utterances(path) if is_tar else jsonl_utterances(path, look_above=True)

    paths = list_files(source, ".jsonl", ".jsonl.gz", ".tar") if source.is_dir() else [source]
    return read_each(source, paths, read)
