"""Corpus-level word and character error rates."""

import re
import unicodedata
from collections.abc import Sequence

import jiwer

NORMALIZER = "lower case, no punctuation"


def normalize(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    return " ".join(re.findall(r"\w+(?:'\w+)*", folded))


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """In percent: all edits over all reference words, or characters with spaces."""
    pair = [normalize(text) for text in references], [normalize(text) for text in hypotheses]
    return {"wer": round(100 * jiwer.wer(*pair), 2), "cer": round(100 * jiwer.cer(*pair), 2)}


def matching_words(reference: Sequence[str], hypothesis: Sequence[str]) -> list[tuple[int, int]]:
    """Index pairs of the words that a minimal alignment finds correct."""

    def sentence(words: Sequence[str]) -> str:
        return " ".join(normalize(word).replace(" ", "-") or "-" for word in words)

    (chunks,) = jiwer.process_words(sentence(reference), sentence(hypothesis)).alignments
    return [
        (chunk.ref_start_idx + offset, chunk.hyp_start_idx + offset)
        for chunk in chunks
        if chunk.type == "equal"
        for offset in range(chunk.ref_end_idx - chunk.ref_start_idx)
    ]
