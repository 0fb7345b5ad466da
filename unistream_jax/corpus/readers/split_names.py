"""Names a corpus's splits, and draws a validation split where it has none."""

import contextlib
import enum
import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from unistream_jax.corpus.readers.audio_index import full_path
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.data.utterance import Items, Utterance
from unistream_jax.errors import UserError
from unistream_jax.locations import entries

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "development", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
    "devtest": "devtest",
}
_ANY = "|".join(_SPLITS)
_KEYWORD = re.compile(rf"(?<![a-z])({_ANY})(?=(?:set|data|clean|other)?(?![a-z]))")
# Names that mean something else than their first keyword does.
_IDIOMS = (
    (re.compile(r"(?<![a-z])(h[eo]ld)[-_]out"), r"\1out"),
    (re.compile(rf"(?<![a-z])(?:no|non|not|without)[-_](?:{_ANY})"), "rest"),  # tr_no_dev
    (re.compile(r"(?<![a-z])train[-_]dev(?![a-z])"), "dev"),  # Kaldi's development set.
    (re.compile(r"cv-valid-"), "cv-"),  # Common Voice 1.
)
_FILLER = (
    "set|data|dataset|split|manifest|metadata|list|filelist|files|cuts|supervisions|shard|part"
    "|audio|wavs?|clips|text|txt|transcripts?|transcription|jsonl?|csv|tsv|tar|parquet|gz"
)
_FOLDER_END = re.compile(rf"[-_.]?(?<![a-z])(?:{_FILLER})(?![a-z]).*|[^a-z0-9_.-].*")
_SHARD_NUMBER = re.compile(r"[-_.]\d+(?![a-z]).*|^\d{5}.*")
_QUALIFIERS = re.compile(
    r"(?!0$)\d*(?:[-_.]?(?:clean|other|hires|net|meeting|(?:un)?seen"
    rf"|{_FILLER})|[-_.](?:(?:{_ANY})(?:\d\d+)?|[a-z][a-z]|[1-9]\d*+[hk]?))*"
)
_LIBRISPEECH = re.compile(r"(?:dev|test)(?:-(?:clean|other).*|[_.](?:clean|other))")


class _Mention(NamedTuple):
    """A name in lower case, cut around the word that names a split."""

    before: str
    keyword: str
    after: str

    @property
    def plain(self) -> bool:
        """Whether the name says little else, as `test-clean` does, unlike `test_the_reader`."""
        return bool(_QUALIFIERS.fullmatch(self.after[:100]))

    def split(self, of_file: bool = False) -> str:
        """What follows the keyword is kept, so that two test sets are not mixed."""
        rest = _FOLDER_END.sub("", _SHARD_NUMBER.sub("", self.after) if of_file else self.after)
        rest = rest[:40].rstrip("-_.")
        return self.keyword + rest if rest and not self.trains else _SPLITS[self.keyword]

    @property
    def trains(self) -> bool:
        return _SPLITS[self.keyword] == "train"


def _mention(name: str) -> _Mention | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\s+", "_", name.strip()).lower()
    for idiom, meaning in _IDIOMS:
        name = idiom.sub(meaning, name)
    found = _KEYWORD.search(name)
    return _Mention(name[: found.start()], found[1], name[found.end() :]) if found else None


@functools.lru_cache(256)
def usual_split(value: str) -> str | None:
    """Returns the split that a column's value stands for, if that is one of the usual names."""
    if not (mention := _mention(value)):
        return None
    if mention.trains or mention.split() == "validation":
        return mention.split()
    return "_".join(value.lower().split())


def named_split(value: str | None) -> str | None:
    """Returns the split that a value stands for. An unusual name is a split of its own."""
    return usual_split(value or "") or (value or "").strip().lower() or None


def file_split(path: Path) -> str | None:
    """Returns the split that a manifest or a shard is named after."""
    mention = _mention(path.name)
    return mention.split(of_file=True) if mention else None


def strictness(split: str | None) -> int:
    """Where two splits claim the same audio, the stricter one gets it."""
    return {None: 0, "train": 1, "validation": 2}.get(split, 3)


class _Place(enum.Enum):
    """The further a folder lies from the corpus, the less its name says about the corpus."""

    INSIDE = enum.auto()
    SOURCE = enum.auto()
    AROUND_MANIFEST = enum.auto()
    OUTSIDE = enum.auto()


def _folder_split(folder: Path, place: _Place) -> str | None:
    if not (mention := _mention(folder.name)) or _is_home(folder):
        return None
    if place is _Place.AROUND_MANIFEST and _is_home(folder.parent):  # Such as ~/dev.
        place = _Place.OUTSIDE
    certain = {
        # Dev and Val are first names too.
        _Place.INSIDE: mention.plain or mention.keyword not in ("dev", "val", "train", "training"),
        _Place.SOURCE: mention.plain,
        _Place.AROUND_MANIFEST: mention.plain and not mention.before,
        _Place.OUTSIDE: bool(_LIBRISPEECH.fullmatch(folder.name.lower())),
    }[place]
    if certain or (not mention.trains and _beside_training_set(folder, mention)):
        return mention.split()
    return None


def _is_home(folder: Path) -> bool:
    return folder.parent.name in ("home", "Users") or folder == Path.home()


def _beside_training_set(folder: Path, mention: _Mention) -> bool:
    """Returns whether it lies beside a training set, as `test_yesno` does beside `train_yesno`."""
    with contextlib.suppress(OSError):
        beside = (_mention(name) for name, is_folder in entries(folder.parent) if is_folder)
        return any(
            other.before == mention.before and (other.plain or other.after == mention.after)
            for other in beside
            if other and other.trains
        )
    return False


def is_split_folder(folder: Path, root: Path) -> bool:
    """Returns whether a folder of the corpus is named after a split, and not after a speaker."""
    if folder == root:
        return bool(_folder_split(full_path(root), _Place.SOURCE))
    mention = _mention(folder.name)
    return bool(mention and (mention.trains or _folder_split(folder, _Place.INSIDE)))


class _SplitNames:
    """The nearest name decides: the manifest's, then those of folders from the inside out."""

    def __init__(self, source: Path, read: Callable[[], Items]) -> None:
        self._source, self._is_folder, self._read = full_path(source), source.is_dir(), read
        self._root = self._source if self._is_folder else self._source.parent
        self._upwards = functools.lru_cache(4096)(self._nearest)
        self._manifest = functools.lru_cache(16)(self._describe)

    def split(self, item: Utterance) -> str | None:
        named, folder = self._manifest(item.manifest)
        if named:
            return named
        audio = full_path(item.location)
        below = _is_below(audio, folder)
        own = self._upwards(audio.parent, folder if below else None)
        in_corpus = below and (self._is_folder or _is_below(audio, self._source))
        # A manifest may list audio from anywhere, so the audio's folders count only if they differ.
        if own and below and (in_corpus or self._folders_differ):
            return own
        if around := self._upwards(folder, None):
            return around
        if own and self._folders_differ:
            return own
        named = file_split(audio)
        return named if named and self._files_name_training_set else None

    def _describe(self, manifest: Path | None) -> tuple[str | None, Path]:
        """Returns the split that a manifest is named after, and its folder."""
        path = full_path(manifest) if manifest else self._source
        return (None, path) if path == self._root else (file_split(path), path.parent)

    def _nearest(self, folder: Path, stop: Path | None) -> str | None:
        if folder == stop or folder == folder.parent:
            return None
        place = _Place.INSIDE if _is_below(folder, self._root) else _Place.OUTSIDE
        if folder == self._root:
            place = _Place.SOURCE if self._is_folder else _Place.AROUND_MANIFEST
        return _folder_split(folder, place) or self._upwards(folder.parent, stop)

    def _all_audio(self) -> Iterator[Path]:
        return (full_path(item.location) for item in self._read() if isinstance(item, Utterance))

    @functools.cached_property
    def _folders_differ(self) -> bool:
        splits = (self._upwards(audio.parent, None) for audio in self._all_audio())
        first = next(splits)
        return any(split != first for split in splits)

    @functools.cached_property
    def _files_name_training_set(self) -> bool:
        """`test_1.wav` is held out if there is a `train_1.wav`. Alone, it is just a name."""
        mentions = (_mention(audio.name) for audio in self._all_audio())
        return any(mention.trains and mention.plain for mention in mentions if mention)


def _is_below(path: Path, folder: Path) -> bool:
    return str(path).startswith(str(folder).rstrip("/") + "/")


def with_splits(read: Callable[[Path], Items], source: Path) -> Items:
    """Reads a corpus, and holds out what its file and folder names mark as held out."""
    names = _SplitNames(source, lambda: read(source))
    for item in read(source):
        if isinstance(item, Utterance):
            named = None if item.split else names.split(item)
            split = item.split or (None if named == "train" else named)
            item = replace(item, split=split, manifest=item.manifest or source)
        yield item


_HASHES = 2**48
_LARGE_UTTERANCES, _LARGE_SPEAKERS = 1000, 30


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:6])


def chance(name: str) -> float:
    """Returns a number from 0 to 1 that depends on the name alone."""
    return _hash(name) / _HASHES


class Candidate(NamedTuple):
    """An utterance and its given split. Candidates with one id stay together."""

    split: str | None
    speaker: str
    id: str


class Validation:
    """Holds out the speakers whose hash lies under the share, so that adding data moves none.

    Where that misses the share, the fewest speakers change sides to come near it. Where speakers
    are too few for that, single utterances are drawn in the same way.
    """

    def __init__(self, share: float) -> None:
        if not 0 <= share < 1:
            raise UserError(f"the validation share must lie in 0..1, not {share}")
        self._share, self._total = share, 0
        self._speakers, self._ids = DiskTable(), DiskTable()

    def note(self, candidate: Candidate) -> None:
        """Counts an utterance. The whole corpus must be noted before `split` is called."""
        if candidate.split == "validation":
            self._share = 0.0
        elif candidate.split is None and self._share:
            self._total += 1
            self._speakers.count(_hash(candidate.speaker))
            self._ids.count(_hash(candidate.id))

    @property
    def drawn(self) -> bool:
        """Whether the validation set is drawn here, and is not the corpus's own."""
        return bool(self._share and self._total)

    def split(self, given: str | None, speaker: str, identifier: str) -> str:
        if given or not self._share:
            return given or "train"
        by_speaker, moved = self._draw
        key = _hash(speaker if by_speaker else identifier)
        return "validation" if (key < self._share * _HASHES) != (key in moved) else "train"

    @functools.cached_property
    def _draw(self) -> tuple[bool, set[int]]:
        """A pair: whether whole speakers are drawn, and the hashes that change sides."""
        share, total = self._share, self._total
        near = min(0.03, share / 5)
        # In a large corpus, that no speaker changes sides matters more than the exact share.
        large = total >= _LARGE_UTTERANCES and len(self._speakers) >= _LARGE_SPEAKERS
        for tolerance in (min(0.05, share / 2) if large else near, 0.4 * share * (1 - share)):
            fewest, most = (round(total * (share + x), 6) for x in (-tolerance, tolerance))
            taken, moved = self._take(self._speakers, fewest, most)
            if taken >= fewest:
                return True, moved
        nearest = int(total * share + 0.5)
        fewest, most = min(total * (share - near), nearest), max(total * (share + near), nearest)
        return False, self._take(self._ids, fewest, most)[1]

    def _take(self, groups: DiskTable, fewest: float, most: float) -> tuple[int, set[int]]:
        """Goes through the groups by hash. Returns the utterances taken, and the groups moved."""
        taken, moved = 0, set[int]()
        for key, size in groups.counts():
            under = key < self._share * _HASHES
            if not under and taken >= fewest:
                break
            fits = taken + size <= min(most, self._total - 1)
            taken += size * fits
            if fits != under:
                moved.add(key)
        return taken, moved
