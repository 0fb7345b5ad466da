"""What `prepare` does with a transcript: it stores the spoken form, timed by an aligner."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from unistream_jax.audio.timebase import Samples
from unistream_jax.corpus.aligners import Aligners
from unistream_jax.corpus.label_sources import Clips, open_label_source
from unistream_jax.data.labels import Label
from unistream_jax.data.utterance import Utterance, language_tag
from unistream_jax.errors import UserError
from unistream_jax.labels import transcript
from unistream_jax.labels.timing import Timing, UnknownLanguage
from unistream_jax.progress import say
from unistream_jax.text.non_speech import marks_no_speech
from unistream_jax.text.words import spaced, split_words


def is_test(split: str | None) -> bool:
    return split not in (None, "train", "validation")


def checked_language(given: str) -> str:
    tag = language_tag(given)
    if tag and not re.fullmatch("[a-z]{2,3}(-[a-z0-9]+)*", tag):
        raise UserError(f"'{given}' is no language tag, such as en, de or zh-CN")
    return tag


def labelled(item: Utterance, samples: int, language: str = "") -> Label:
    """`language` counts where the corpus names none. A test set keeps its digits."""
    language = item.language or language
    label = Label(item.id, item.speaker, samples, None, language=language)
    text = " ".join(word.text for word in item.words) if item.words else item.text
    if item.words == () or marks_no_speech(text):
        return replace(label, words=())
    written = transcript.cleaned(text)
    if not item.words:
        said = written if is_test(item.split) else transcript.spoken(written, language)
        label = replace(label, untimed_text=said)
    else:
        words, guessed = transcript.cleaned_words(item.words, item.guessed)
        if not is_test(item.split):
            words, guessed = transcript.spoken_timed(words, guessed, language)
        label = replace(label, words=words or None, guessed=guessed)
    return replace(label, written=written) if transcript.differs(written, label.text) else label


class Aligner:
    """It loads on first use, so that corpora with timestamps need no PyTorch."""

    def __init__(self, name: str) -> None:
        self._name, self._has_warned = name, False

    @functools.cached_property
    def _aligners(self) -> Aligners:
        return Aligners([open_label_source(self._name)])

    def timed(self, labels: Sequence[Label], audio: Callable[[int], Samples]) -> list[Label | str]:
        """Each label to store, or the reason to skip it."""
        results: list[Label | str] = list(labels)
        if not (todo := [n for n, label in enumerate(labels) if label.untimed_text]):
            return results
        transcripts = [split_words(spaced(labels[n].text)) for n in todo]
        clips = Clips([labels[n] for n in todo], [audio(n) for n in todo])
        found = self._aligners(clips, transcripts)
        for n, words, timing in zip(todo, transcripts, found, strict=True):
            if isinstance(timing, Timing):
                results[n] = labels[n].timed(words, timing)
            elif isinstance(timing, UnknownLanguage):
                self._warn(labels[n])
            else:
                results[n] = str(timing)
        return results

    def _warn(self, label: Label) -> None:
        if not self._has_warned:
            say(
                f"{self._name} does not know the language of {label.id}. Such utterances are "
                "stored without timestamps; docs/labelling.md shows how to train an aligner"
            )
        self._has_warned = True
