"""The reader for each format."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from unistream_jax.corpus.readers.an4 import read_an4
from unistream_jax.corpus.readers.common_voice import read_common_voice
from unistream_jax.corpus.readers.detection import detect_format
from unistream_jax.corpus.readers.emilia import read_emilia
from unistream_jax.corpus.readers.folder import (
    read_audiofolder,
    read_folder,
    read_libritts,
    read_mfa,
    read_named,
)
from unistream_jax.corpus.readers.gigaspeech import read_gigaspeech
from unistream_jax.corpus.readers.jsonl import read_jsonl
from unistream_jax.corpus.readers.kaldi import read_kaldi
from unistream_jax.corpus.readers.lhotse import read_lhotse
from unistream_jax.corpus.readers.librispeech import read_librispeech
from unistream_jax.corpus.readers.nemo import read_nemo
from unistream_jax.corpus.readers.parquet import read_parquet
from unistream_jax.corpus.readers.split_names import Items, named_split
from unistream_jax.corpus.readers.tables import read_tables
from unistream_jax.corpus.readers.vctk import read_vctk
from unistream_jax.corpus.readers.webdataset import read_webdataset
from unistream_jax.data.utterance import Utterance
from unistream_jax.errors import UserError

READERS: dict[str, Callable[..., Items]] = {
    "jsonl": read_jsonl,
    "csv": read_tables,
    "tsv": read_tables,
    "ljspeech": read_tables,
    "audiofolder": read_audiofolder,
    "parquet": read_parquet,
    "webdataset": read_webdataset,
    "folder": read_folder,
    "named": read_named,
    "mfa": read_mfa,
    "librispeech": read_librispeech,
    "libritts": read_libritts,
    "vctk": read_vctk,
    "an4": read_an4,
    "common_voice": read_common_voice,
    "emilia": read_emilia,
    "gigaspeech": read_gigaspeech,
    "kaldi": read_kaldi,
    "nemo": read_nemo,
    "lhotse": read_lhotse,
}
_SUBSETS = {"gigaspeech": ("xs", "s", "m", "l", "xl"), "vctk": ("mic1", "mic2")}


def reader(corpus_format: str | None, subset: str | None = None) -> Callable[[Path], Items]:
    """With no format, the reader detects that of each source."""
    if corpus_format is not None and corpus_format not in READERS:
        raise UserError(f"no format '{corpus_format}'; choose from {', '.join(READERS)}")
    offered = [x for name in _SUBSETS if corpus_format in (name, None) for x in _SUBSETS[name]]
    if subset is not None and subset.lower() not in offered:
        raise UserError("only gigaspeech takes a subset: XS, S, M, L or XL; and vctk: mic1 or mic2")
    if corpus_format is None:
        return lambda source: reader(detect_format(source), subset)(source)
    return functools.partial(READERS[corpus_format], **({"subset": subset} if subset else {}))


def read_corpus(
    sources: Sequence[Path],
    corpus_format: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> Items:
    """The items of all sources. `split` replaces their own; from `train`, validation is drawn."""
    split = named_split(split)
    formats = [corpus_format or detect_format(source) for source in sources]
    for source, name in zip(sources, formats, strict=True):
        items = reader(name, subset)(source)
        if (first := next(items, None)) is None:
            raise UserError(f"{source}: holds no utterances in the format '{name}'")
        for item in itertools.chain([first], items):
            if split and isinstance(item, Utterance):
                item = replace(item, split=None if split == "train" else split)
            yield item
