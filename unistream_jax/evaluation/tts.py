"""Scores streaming synthesis against recordings of the same texts."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.evaluation.error_rates import NORMALIZER, error_rates
from unistream_jax.evaluation.selection import transcribed
from unistream_jax.progress import tracked
from unistream_jax.streaming.model import StreamingModel


class Recognizer(Protocol):
    name: str

    def transcribe(self, samples: Samples) -> str: ...


@dataclass
class OwnEars:
    """The model as its own judge. It needs no torch, and flatters the model."""

    model: StreamingModel
    name: str = "the model itself"

    def transcribe(self, samples: Samples) -> str:
        return " ".join(word.text for word in self.model.transcribe(samples, SAMPLE_RATE))


@dataclass(frozen=True)
class _Spoken:
    audio: Samples
    seconds: float
    first_audio_seconds: float
    cut_off: bool


def _speak(model: StreamingModel, text: str, prompt: Samples, seed: int) -> _Spoken:
    started = time.perf_counter()
    session = model.speak((prompt, SAMPLE_RATE), seed=seed)
    session.feed(text)
    chunks = session.close()
    if (first := next(chunks, None)) is None:
        raise UserError("the text has no words")
    first_audio = time.perf_counter() - started
    audio = np.concatenate([first, *chunks])
    return _Spoken(audio, time.perf_counter() - started, first_audio, bool(session.cut_offs))


def choose_prompts(split: Split, indices: list[int], seed: int) -> list[tuple[int, int | None]]:
    """For each utterance: another by its speaker if there is one, and one by someone else."""
    rng = np.random.default_rng(seed)
    by_speaker: dict[str, list[int]] = defaultdict(list)
    for index, label in enumerate(split.labels):
        by_speaker[label.speaker].append(index)
    prompts = []
    for index in indices:
        speaker = split.labels[index].speaker
        own = [other for other in by_speaker[speaker] if other != index] or [index]
        rivals = [name for name in by_speaker if name != speaker]
        rival = int(rng.choice(by_speaker[rivals[rng.integers(len(rivals))]])) if rivals else None
        prompts.append((int(rng.choice(own)), rival))
    return prompts


def evaluate_tts(
    model: StreamingModel,
    split: Split,
    judge: Recognizer,
    embed_speaker: Callable[[Samples], np.ndarray] | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """A text that the model refuses counts as all wrong, and as the wrong voice."""
    indices = transcribed(split, limit)
    prompts = choose_prompts(split, indices, seed)
    model.speak()  # Refuses a model that cannot speak, before each text fails for that reason.
    model.warm_up()
    # All speech first: a judge's threads would disturb the timing.
    outputs: list[_Spoken | UserError] = []
    for index, (own, _) in tracked(zip(indices, prompts, strict=True), "speak", len(indices)):
        try:
            outputs.append(_speak(model, split.labels[index].text, split.audio(own), seed))
        except UserError as error:
            outputs.append(error)

    items: list[dict[str, Any]] = []
    work = zip(indices, prompts, outputs, strict=True)
    for index, (own, rival), output in tracked(work, "judge", len(indices)):
        label = split.labels[index]
        item: dict[str, Any] = {"id": label.id, "text": label.text, "heard": ""}
        item["heard_in_recording"] = judge.transcribe(split.audio(index))
        items.append(item)
        if isinstance(output, UserError):
            item["refused"] = str(output).partition(";")[0]
            continue
        item["heard"] = judge.transcribe(output.audio)
        if embed_speaker and rival is not None:
            voice = embed_speaker(output.audio)
            item["similarity"] = float(voice @ embed_speaker(split.audio(own)))
            item["rival_similarity"] = float(voice @ embed_speaker(split.audio(rival)))

    texts = [item["text"] for item in items]
    recordings = error_rates(texts, [item["heard_in_recording"] for item in items])
    result: dict[str, Any] = {
        "split": split.name,
        "utterances": len(items),
        "judge": judge.name,
        "normalizer": NORMALIZER,
        "seed": seed,
        **error_rates(texts, [item["heard"] for item in items]),
        **{f"recordings_{name}": rate for name, rate in recordings.items()},
    }
    if compared := [item for item in items if "similarity" in item]:
        nearer = sum(item["similarity"] > item["rival_similarity"] for item in compared)
        result["speaker_similarity"] = round(float(np.mean([i["similarity"] for i in compared])), 3)
        result["nearer_own_voice_percent"] = round(100 * nearer / len(items), 2)
    if spoken := [output for output in outputs if isinstance(output, _Spoken)]:
        duration = sum(len(output.audio) for output in spoken) / SAMPLE_RATE
        latency = float(np.median([output.first_audio_seconds for output in spoken]))
        result["real_time_factor"] = round(sum(output.seconds for output in spoken) / duration, 4)
        result["first_audio_ms"] = round(1000 * latency, 1)
    cut_off = sum(output.cut_off for output in spoken)
    return result | {"cut_off": cut_off, "refused": len(items) - len(spoken), "items": items}
