"""Keeps the words of a transcript that two of three sources support."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unistream_jax.labels.timing import matches
from unistream_jax.text.words import word_key

_PIECE = re.compile(r".*?\w[-\u2013\u2014/]+(?=\w)|.+")
_EDGES = re.compile(r"(\W*)(.*?)([.,;:!?\"'\u201d\u2019)\]\u3001\u3002\uff01-\uff1f-]*)", re.DOTALL)
_MAX_GAP_CELLS = 20_000  # Sources that disagree for longer than this are not worth aligning.
_MOVES = [move for move in itertools.product((1, 0), repeat=3) if any(move)]


class _Piece(NamedTuple):
    """A word, or a part of a hyphenated one."""

    text: str
    key: str
    continues: bool


Column = tuple[_Piece | None, ...]


class Vote(NamedTuple):
    """The result of a vote.

    Attributes:
        words: The words that at least two sources support.
        disputed: The share of positions at which no two sources agree.
    """

    words: list[str]
    disputed: float


def vote(given: Sequence[str], first: Sequence[str], second: Sequence[str]) -> Vote:
    """Corrects a transcript by a majority vote with two ASR hypotheses, word by word.

    Args:
        given: The corpus's transcript, whose casing and punctuation stay. If it is empty, the
            two hypotheses must agree.
        first: One ASR system's words.
        second: Another's.
    """
    kept: list[_Piece] = []
    disputes = 0
    for column in _columns(*map(_pieces, (given, first, second))):
        keys = [piece and piece.key for piece in column]
        agreed = [key for key in keys if keys.count(key) > 1 and (key or given)]
        disputes += not agreed
        if agreed and agreed[0]:
            kept.append(_written(column, agreed[0], " ".join(given)))
        elif column[0] and kept and (mark := _parts(column[0].text)[2].strip("-")):
            before, word, _ = _parts(kept[-1].text)
            kept[-1] = _Piece(before + word + mark, kept[-1].key, False)
    words = "".join(piece.text + " " * (not piece.continues) for piece in kept).split()
    return Vote(words, disputes / max(len(kept) + disputes, 1))


def _pieces(words: Sequence[str]) -> list[_Piece]:
    parts = [_PIECE.findall(word) for word in words]
    return [_Piece(p, word_key(p), n < len(ps)) for ps in parts for n, p in enumerate(ps, start=1)]


def _parts(text: str) -> tuple[str, ...]:
    match = _EDGES.fullmatch(text)
    assert match is not None
    return match.groups()


def _written(column: Column, key: str, given: str) -> _Piece:
    """A corrected word takes the punctuation and the case of the one that it replaces."""
    own, supporters = column[0], [piece for piece in column if piece and piece.key == key]
    if own and own.key == key:
        return own
    cased = next((p for p in supporters if p.text != p.key and not p.text.isupper()), supporters[0])
    if not given:
        return cased
    word = _parts(cased.text)[1]
    before, replaced, after = _parts(own.text) if own else ("", "", "")
    if given.isupper():
        word = word.upper()
    elif given.islower() or (word.isupper() and len(word) > 1):
        word = word.lower()
    if replaced.istitle() and replaced != "I":
        word = word[:1].upper() + word[1:]
    return _Piece(before + word + after, key, bool(own and own.continues))


def _columns(*sources: list[_Piece]) -> Iterator[Column]:
    """Words that all share are anchors; only the gaps between them need a three-way alignment."""
    keys = [[piece.key for piece in source] for source in sources]
    lead = 0 if keys[0] else 1
    found = [matches(keys[lead], other) for other in keys[lead:]]
    anchors = [
        (0,) * lead + tuple(f[i] for f in found) for i in found[0] if all(i in f for f in found)
    ]
    starts = [0, 0, 0]
    for stops in [*anchors, tuple(map(len, sources))]:
        yield from _gap([s[a:b] for s, a, b in zip(sources, starts, stops, strict=True)])
        if stops[lead] < len(sources[lead]):
            yield tuple(s[i] if s else None for s, i in zip(sources, stops, strict=True))
        starts = [stop + 1 for stop in stops]


def _gap(sources: list[list[_Piece]]) -> list[Column]:
    """Returns the alignment with the fewest disagreements, summed over the three pairs."""
    if (
        math.prod(len(source) + 1 for source in sources) > _MAX_GAP_CELLS
        or max(map(len, sources)) > 200
    ):
        return list(itertools.zip_longest(*sources))

    @functools.cache
    def best(*places: int) -> tuple[int, tuple[Column, ...]]:
        options = []
        for move in _MOVES:
            if all(p + m <= len(s) for p, m, s in zip(places, move, sources, strict=True)):
                column = tuple(
                    s[p] if m else None for p, m, s in zip(places, move, sources, strict=True)
                )
                cost, rest = best(*(p + m for p, m in zip(places, move, strict=True)))
                distinct = len({piece and piece.key for piece in column})
                options.append((cost + (0, 0, 2, 3)[distinct], (column, *rest)))
        return min(options, key=lambda option: option[0], default=(0, ()))

    return list(best(0, 0, 0)[1]) if any(sources) else []
