"""Draws a validation set from a corpus that has none."""

import functools
import hashlib
from typing import NamedTuple

from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.errors import UserError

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
