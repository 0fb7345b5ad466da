"""The reader for each format."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from unistream_jax.corpora.an4 import read_an4
from unistream_jax.corpora.common_voice import read_common_voice
from unistream_jax.corpora.emilia import read_emilia
from unistream_jax.corpora.folder import read_folder, read_libritts, read_named
from unistream_jax.corpora.gigaspeech import read_gigaspeech
from unistream_jax.corpora.jsonl import read_jsonl
from unistream_jax.corpora.kaldi import read_kaldi
from unistream_jax.corpora.lhotse import read_lhotse
from unistream_jax.corpora.librispeech import read_librispeech
from unistream_jax.corpora.nemo import read_nemo
from unistream_jax.corpora.utterance import Problem, Utterance
from unistream_jax.errors import UserError

Reader = Callable[[Path], Iterable[Utterance | Problem]]
READERS: dict[str, Reader] = {
    "jsonl": read_jsonl,
    "folder": read_folder,
    "named": read_named,
    "librispeech": read_librispeech,
    "libritts": read_libritts,
    "an4": read_an4,
    "common_voice": read_common_voice,
    "emilia": read_emilia,
    "gigaspeech": read_gigaspeech,
    "kaldi": read_kaldi,
    "nemo": read_nemo,
    "lhotse": read_lhotse,
}


def reader(corpus_format: str, subset: str | None = None) -> Reader:
    if corpus_format not in READERS:
        raise UserError(f"no format '{corpus_format}'; choose from {', '.join(READERS)}")
    if subset is None:
        return READERS[corpus_format]
    if corpus_format != "gigaspeech" or subset.upper() not in ("XS", "S", "M", "L", "XL"):
        raise UserError("only gigaspeech takes a subset: XS, S, M, L or XL")
    return functools.partial(read_gigaspeech, subset=subset)
