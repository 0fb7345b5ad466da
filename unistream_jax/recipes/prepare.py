"""From a corpus to a data set: decode, align where word times are missing, split, store."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.files import encode_flac, read_audio
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.corpora.an4 import read_an4
from unistream_jax.corpora.common_voice import read_common_voice
from unistream_jax.corpora.folder import read_folder, read_named
from unistream_jax.corpora.jsonl import read_jsonl
from unistream_jax.corpora.librispeech import read_librispeech
from unistream_jax.corpora.utterance import Problem, Utterance, Word, split_words
from unistream_jax.data.labels import Label
from unistream_jax.data.shards import DataSet, write_data_set
from unistream_jax.errors import UserError
from unistream_jax.judges.wav2vec2 import DEFAULT_MODEL, Wav2Vec2
from unistream_jax.labels.forced_alignment import align_words
from unistream_jax.progress import say, tracked

READERS: dict[str, Callable[[Path], Iterable[Utterance | Problem]]] = {
    "jsonl": read_jsonl,
    "librispeech": read_librispeech,
    "an4": read_an4,
    "folder": read_folder,
    "named": read_named,
    "common_voice": read_common_voice,
}
MAX_UTTERANCE_SECONDS = 600
_END_TOLERANCE_SECONDS = 0.25


@dataclass(frozen=True)
class Prepared:
    data: DataSet
    problems: list[str]


class WordAligner:
    """Loads its model on first use, so that corpora with word times need no torch."""

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        self.load = functools.cache(lambda: Wav2Vec2(model))

    def __call__(self, samples: Samples, words: list[str]) -> tuple[Word, ...]:
        model = self.load()
        log_probs = model.log_probs(samples)
        return align_words(log_probs, words, model.alphabet, model.blank, model.frame_seconds)


def prepare(
    source: Path | Sequence[Path],
    corpus_format: str,
    out: Path,
    validation_share: float = 0.1,
    aligner: str | None = DEFAULT_MODEL,
) -> Prepared:
    """Reads corpora and stores them. Bad items are printed, listed in the result and left out.

    With no `aligner`, a transcript that comes without word times is stored without them.
    """
    if not 0 <= validation_share < 1:
        raise UserError(f"the validation share must lie in 0..1, not {validation_share}")
    items: list[Utterance | Problem] = []
    for path in [source] if isinstance(source, Path) else source:
        if not (found := list(READERS[corpus_format](path))):
            raise UserError(f"{path}: holds no utterances in the format '{corpus_format}'")
        items += found
    held_out = choose_validation([u for u in items if isinstance(u, Utterance)], validation_share)
    return store_utterances(
        items, out, len(items), held_out, WordAligner(aligner) if aligner else None
    )


def choose_validation(utterances: list[Utterance], share: float) -> set[str]:
    """Ids to hold out: whole speakers, or single utterances where speakers are too few."""
    if any(utterance.split == "validation" for utterance in utterances):
        return set()
    free = [utterance for utterance in utterances if utterance.split is None]
    by_speaker = share * len({utterance.speaker for utterance in free}) >= 1
    groups = {u.id: u.speaker if by_speaker else u.id for u in free}
    ranked = sorted(set(groups.values()), key=lambda name: hashlib.sha256(name.encode()).digest())
    chosen = set(ranked[: int(share * len(ranked))])
    return {identifier for identifier, group in groups.items() if group in chosen}


def store_utterances(
    items: Iterable[Utterance | Problem],
    out: Path,
    total: int | None = None,
    held_out: Iterable[str] = (),
    aligner: WordAligner | None = None,
) -> Prepared:
    """Stores utterances in their own split, else in `validation` if held out, else in `train`."""
    held_out = set(held_out)
    problems: list[str] = []
    stored: set[str] = set()
    with write_data_set(out) as writer:
        for item in tracked(items, "prepare", total):
            if (
                aligner
                and isinstance(item, Utterance)
                and item.words is None
                and split_words(item.text)
            ):
                aligner.load()  # Outside the `try`: a missing aligner is no fault of this item.
            try:
                if isinstance(item, Problem):
                    raise UserError(item.message)
                if item.id in stored:
                    raise UserError(f"{item.id}: listed more than once")
                label, samples = _labelled_audio(item, aligner)
                split = item.split or ("validation" if item.id in held_out else "train")
                writer.add(split, label, audio=encode_flac(samples))
                stored.add(item.id)
            except UserError as error:
                problems.append(str(error))
                say(f"skipped {error}")
        if not stored:
            raise UserError(f"{out}: not written, as no item could be used")
        if problems:
            listing = "".join(f"{problem}\n" for problem in problems)
            (writer.folder / "skipped.txt").write_text(listing, "utf-8", "backslashreplace")
    return Prepared(DataSet(out), problems)


def _labelled_audio(item: Utterance, aligner: WordAligner | None) -> tuple[Label, Samples]:
    if isinstance(item.audio, Path):
        origin, samples = str(item.audio), read_audio(item.audio, MAX_UTTERANCE_SECONDS)
    else:
        origin, samples = item.id, item.audio
    if not len(samples):
        raise UserError(f"{origin}: holds no samples")
    words, seconds = item.words, len(samples) / SAMPLE_RATE
    text = split_words(item.text)
    if aligner and words is None and text:
        try:
            words = aligner(samples, text)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
    if words and words[-1].end > seconds + _END_TOLERANCE_SECONDS:
        raise UserError(
            f"{origin}: the last word ends at {words[-1].end:g} s but the audio at {seconds:.2f} s"
        )
    untimed = " ".join(text) if words is None else ""
    return Label(item.id, item.speaker, len(samples), words, untimed, item.language), samples
