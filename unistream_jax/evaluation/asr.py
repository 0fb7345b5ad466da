"""Scores streaming recognition."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.corpora.utterance import Word
from unistream_jax.data.labels import Label
from unistream_jax.data.shards import Split
from unistream_jax.evaluation.journal import journalled
from unistream_jax.evaluation.protocols import Protocol, protocol_named
from unistream_jax.evaluation.result import Clip, Result
from unistream_jax.evaluation.selection import item_of, transcribed
from unistream_jax.labels.timing import matches
from unistream_jax.streaming.asr_session import HeardWord
from unistream_jax.streaming.model import StreamingModel
from unistream_jax.streaming.pool import slots_for
from unistream_jax.text.words import word_key

_TIMED_UTTERANCES = 5


def evaluate_asr(
    model: StreamingModel,
    split: Split,
    limit: int | None = None,
    protocol: str | None = None,
    folder: Path | None = None,
    slots: int | None = None,
) -> Result:
    """The protocol is `whisper`; or `plain` for a closed vocabulary, which writes no digits."""
    rules = protocol_named(protocol or ("plain" if model.text.vocabulary else "whisper"))
    indices = transcribed(split, limit)
    labels = split.read_labels(indices)
    model.listen()  # Refuses a model that cannot listen.

    def listen(todo: list[int]) -> Iterator[Any]:
        streams = ([split.audio(indices[n])] for n in todo)
        for served in model.transcribe_all(
            streams, slots_for(len(indices)) if slots is None else slots
        ):
            if served.error:
                raise served.error
            yield [[astuple(word) for word in served.output], served.cut_offs]

    def speed(_: list[int]) -> Iterator[float]:
        """Of one stream alone, after compilation."""
        clips = [split.audio(index) for index in indices[:_TIMED_UTTERANCES]]
        model.transcribe(max(clips, key=len)[: 2 * SAMPLE_RATE], SAMPLE_RATE)
        started = time.perf_counter()
        for samples in clips:
            model.transcribe(samples, SAMPLE_RATE)
        yield round((time.perf_counter() - started) * SAMPLE_RATE / sum(map(len, clips)), 4)

    heard = journalled(folder, "listen", None, [label.id for label in labels], listen)
    words = [list(itertools.starmap(HeardWord, found)) for found, _ in heard]
    items = [_item(label, found, rules) for label, found in zip(labels, words, strict=True)]

    def clips(n: int) -> list[Clip]:
        estimated = [Word(word.text, word.start, word.end) for word in words[n]]
        name = "Recording" if labels[n].words else "Recording, under the words that were heard"
        return [Clip(name, split.audio(indices[n]), labels[n].words or estimated)]

    settings = {"task": "asr", "model": model.name, "split": split.name}
    settings |= {"protocol": rules.name, "normalizer": rules.normalizer}
    more = {
        "words": sum(item["words"] for item in items),
        "empty_references": sum(not item["words"] for item in items),
        "real_time_factor": journalled(folder, "time", None, [""], speed)[0],
        "cut_off": sum(bool(cut_offs) for _, cut_offs in heard),
    }
    return Result(settings, items, more, clips)


def _item(label: Label, heard: list[HeardWord], rules: Protocol) -> dict[str, Any]:
    """A correct word's emission delay is the audio read when it came out, less its true end."""
    true, text = label.words or (), " ".join(word.text for word in heard)
    pairs = matches([word_key(word.text) for word in true], [word_key(w.text) for w in heard])
    item = item_of(label) | {"text": label.text, "heard": text}
    if delays := [heard[j].emitted - true[i].end for i, j in pairs.items()]:
        item |= {"delay_seconds": round(sum(delays), 3), "timed_words": len(delays)}
    return item | rules.errors(label.text, text, label.language)
