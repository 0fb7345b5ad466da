"""Praat's TextGrid files."""

import re
from pathlib import Path

from unistream_jax.corpus.readers.text_files import open_text
from unistream_jax.data.utterance import Word
from unistream_jax.errors import UserError, first_line

PAUSES = ("", "<eps>", "<sil>", "sil", "sp", "[sil]", "!sil")
_WORDS = re.compile(r"[\W_]*words?[\W_]*", re.IGNORECASE)
Tier = tuple[str, list[Word]]  # A speaker, who may be unnamed, and their intervals.


def read_tiers(path: Path) -> tuple[list[Tier], bool]:
    """The tiers of words, as in `ann - words`, and True; or else all but those of phones."""
    from praatio.utilities import textgrid_io

    with open_text(path) as file:
        content = file.read() + "\n"  # Without one, the parser drops the last interval.
    if "\ufffd" in content:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8")
    try:
        tiers = [
            (tier["name"], [Word(x.strip(), float(a), float(b)) for a, b, x in tier["entries"]])
            for tier in textgrid_io.parseTextgridStr(content, False)["tiers"]
            if tier["class"] == "IntervalTier"
        ]
    except Exception as error:  # The parser raises whatever it runs into.
        raise UserError(f"{path}: is no valid TextGrid ({first_line(error)})") from None
    of_words = [(_WORDS.sub("", name), found) for name, found in tiers if _WORDS.search(name)]
    if not (chosen := of_words or [tier for tier in tiers if "phone" not in tier[0].lower()]):
        raise UserError(f"{path}: has no tier of words")
    return [
        (name.strip().lower(), [word for word in found if word.text.lower() not in PAUSES])
        for name, found in chosen
    ], bool(of_words)
