"""Looks up other tools' transcripts and word timestamps by utterance."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from unistream_jax.corpus.readers.audio_index import is_audio, list_files
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.given_times import PAUSES, Tier, read_tiers, seconds
from unistream_jax.corpus.readers.text_files import (
    each,
    json_lines,
    keyed,
    numbered_lines,
    require_file,
)
from unistream_jax.data.utterance import Problem, Word
from unistream_jax.errors import UserError
from unistream_jax.locations import locate
from unistream_jax.progress import say
from unistream_jax.text.words import word_key

FILE_ENDINGS = (".ctm", ".textgrid", ".jsonl", ".json", ".txt", ".gz")
_PRINTED_PROBLEMS = 20


@dataclass(frozen=True)
class _Line:
    id: str | int | None = None
    file: str | None = None  # As `unistream transcribe --json` writes it.
    audio_filepath: str | None = None
    text: str | None = None
    pred_text: str | None = None  # NeMo's, beside the given text.


class Annotations:
    """A CTM file, a folder of TextGrids, JSON lines, or lines of `id words`.

    An utterance is found by its id in any letter case, or else by the end of its path. A line or
    a TextGrid that cannot be read is named and passed over.
    """

    def __init__(self, path: Path) -> None:
        self.path, ending = path, path.name.lower().removesuffix(".gz")
        self._entries, self._tails, self._problems = DiskTable(), DiskTable(), list[str]()
        self._grids = path.is_dir() or ending.endswith(".textgrid")
        self.timed = self._grids or ending.endswith(".ctm")
        if path.is_dir():
            names = ((x.relative_to(path).as_posix(), x) for x in list_files(path, ".textgrid"))
            entries: Iterable[Any] = ((name.rpartition(".")[0], str(x)) for name, x in names)
        elif self._grids:
            require_file(path)
            entries = [(path.stem, str(path))]
        elif self.timed:
            entries = _ctm_words(path)
        elif ending.endswith((".json", ".jsonl")):
            entries = json_lines(path, _Line, _named_text)
        else:
            entries = each(numbered_lines(path), lambda line: [keyed(line)])
        for entry in entries:
            if isinstance(entry, Problem):
                self._skip(entry.message)
            else:
                self._add(_normal(entry[0]), entry[1])
        if not len(self._entries):
            raise UserError(
                next(iter(self._problems), f"{path}: holds no transcripts or word timestamps")
            )
        for message in self._problems:
            say(f"skipped {message}")

    def _skip(self, message: str) -> bool:
        """Notes a problem, and returns whether it is among the first few, which are printed."""
        if is_new := len(self._problems) < _PRINTED_PROBLEMS and message not in self._problems:
            self._problems.append(message)
        return is_new

    def _add(self, name: str, value: Any) -> None:
        if self._entries.add(name, value):
            for tail in _tails(name):
                if not self._tails.add(tail, name):
                    self._tails.put(tail, "")  # Two files share it.
        elif self.timed and not self._grids:
            self._entries.put(name, self._entries.get(name) + value)  # A CTM in another order.
        elif self._entries.get(name) != value:
            self._entries.put(name, None)
            self._skip(f"{self.path}: lists {name} more than once")

    def _find(self, identifier: str, speaker: str) -> Any:
        key, speaker = _normal(identifier), speaker.lower()
        if (found := self._entries.get(key)) is not None:
            return found
        tails = _tails(key)
        # Speakers' folders may reuse file names, so the folders that both give must agree.
        for tail in tails:
            if (found := self._entries.get(tail)) is not None:
                return found
            if (name := self._tails.get(tail)) and tail in (tails[0], _tails(name)[0]):
                return self._entries.get(name)
        name = self._tails.get(f"{speaker}/{tails[-1]}") if speaker else None
        # An aligner's folders need not be the corpus's, unless those tell the speakers apart.
        if not name and self._grids and speaker not in key.split("/")[:-1]:
            name = self._tails.get(tails[-1])
        return self._entries.get(name) if name else None

    def words(
        self, identifier: str, speaker: str = "", transcript: Sequence[str] = ()
    ) -> list[Word] | None:
        """Returns the timed words: of several tiers or channels, those nearest the transcript."""
        if (found := self._find(identifier, speaker)) is None:
            return None
        try:
            tiers = read_tiers(locate(found))[0] if self._grids else _channels(found)
        except UserError as error:
            if self._skip(str(error)):
                say(f"skipped {error}")
            return None
        return _nearest(tiers, speaker.lower(), transcript)

    def text(
        self, identifier: str, speaker: str = "", transcript: Sequence[str] = ()
    ) -> str | None:
        if not self.timed:
            return self._find(identifier, speaker)
        words = self.words(identifier, speaker, transcript)
        return None if words is None else " ".join(word.text for word in words)


def _normal(name: str) -> str:
    return name.strip().lower().replace("\\", "/")


def _tails(name: str) -> list[str]:
    """Returns `a/b/c`, `b/c` and `c` for `a/b/c.wav`."""
    parts = PurePosixPath(name.rpartition(".")[0] if is_audio(name) else name).parts or (name,)
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _nearest(tiers: list[Tier], speaker: str, transcript: Sequence[str]) -> list[Word]:
    from rapidfuzz.distance import Levenshtein  # Late: `prepare` runs without it.

    together = [word for _, words in tiers for word in words]
    own = [words for name, words in tiers if name == speaker]
    choices = [
        sorted(x, key=lambda word: word.start) for x in (*own, together, *dict(tiers).values())
    ]
    if not transcript or len(tiers) == 1:
        return choices[0]
    keys = [*map(word_key, transcript)]
    return min(choices, key=lambda x: Levenshtein.distance(keys, [word_key(w.text) for w in x]))


def _channels(entries: list[Any]) -> list[Tier]:
    channels: dict[str, list[Word]] = {}
    for channel, *word in entries:
        if word[0].lower() not in (*PAUSES, "@"):  # NIST's empty word.
            channels.setdefault(channel, []).append(Word(*word))
    return list(channels.items())


def _named_text(line: _Line) -> tuple[str, str]:
    name = next((x for x in (line.id, line.file, line.audio_filepath) if x is not None), None)
    text = line.text if line.pred_text is None else line.pred_text
    if name is None or text is None:
        raise UserError("needs `id` and `text`")
    return str(name), text


def _ctm_words(path: Path) -> Iterator[tuple[str, list[Any]] | Problem]:
    """Reads a CTM file. Of alternatives between `<ALT_BEGIN>` and `<ALT_END>`, the first counts."""
    passed_over = None

    def word(line: str) -> Iterator[tuple[str, Any]]:
        nonlocal passed_over
        if line.startswith((";;", "#")):
            return
        try:
            name, channel, start, duration, text, *_ = line.split()
            if text.upper() in ("<ALT_BEGIN>", "<ALT>", "<ALT_END>"):
                passed_over = name if text.upper() == "<ALT>" else None
                return
            if name == passed_over or "*" in (start, duration):
                return
            times = seconds(start), seconds(start) + seconds(duration)
        except ValueError:
            raise UserError("expected 'utterance channel start duration word'") from None
        if not 0 <= times[0] <= times[1] < math.inf:
            raise UserError(f"a word cannot start at {start} s and last {duration} s")
        yield name, [channel, text, *times]

    words: Iterator[Any] = each(numbered_lines(path), word)
    for name, group in itertools.groupby(words, lambda x: None if isinstance(x, Problem) else x[0]):
        found = list(group)
        yield from found if name is None else [(name, [entry for _, entry in found])]
