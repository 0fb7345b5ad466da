"""Which utterances are held out for validation."""

import hashlib

from unistream_jax.corpora.utterance import Utterance
from unistream_jax.errors import UserError


def chance(name: str) -> float:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:6]) / 2**48


class Validation:
    """A speaker's name alone decides their side, so no one changes sides when data is added.

    A corpus too small for that gives single utterances, by their ids.
    """

    def __init__(self, share: float) -> None:
        if not 0 <= share < 1:
            raise UserError(f"the validation share must lie in 0..1, not {share}")
        self._share, self._speakers = share, set[str]()
        self._sides: set[bool] = set()

    def note(self, utterance: Utterance) -> None:
        """Call it with the whole corpus before `split`."""
        if utterance.split == "validation":
            self._share = 0.0
        elif utterance.split is None and self._share and not self.by_speaker:
            self._speakers.add(utterance.speaker)
            self._sides.add(chance(utterance.speaker) < self._share)

    @property
    def by_speaker(self) -> bool:
        # Of three speakers, one would be a third of the data, whatever the share.
        return len(self._sides) == 2 and len(self._speakers) * max(self._share, 0.1) >= 1

    def split(self, given: str | None, speaker: str, identifier: str) -> str:
        held_out = chance(speaker if self.by_speaker else identifier) < self._share
        return given or ("validation" if held_out else "train")
