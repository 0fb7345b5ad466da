"""Scores streaming synthesis against recordings of the same texts."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.data.labels import Label
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.evaluation.error_rates import NORMALIZER, error_rates
from unistream_jax.evaluation.latency import drafting_summary, latency_summary, paced_latency
from unistream_jax.evaluation.selection import choose_prompts, transcribed
from unistream_jax.judges.choice import Recognizer
from unistream_jax.progress import tracked
from unistream_jax.streaming.flashtts.model import FlashTts
from unistream_jax.streaming.flashtts.session import Latency
from unistream_jax.streaming.flashtts.token_stream import Drafting
from unistream_jax.streaming.model import StreamingModel
from unistream_jax.streaming.speaking import Speaking

_PACED_TEXTS = 20


@dataclass
class OwnEars:
    """The model as its own judge. It needs no torch, and flatters the model."""

    model: StreamingModel
    name: str = "the model itself"

    def transcribe(self, samples: Samples, language: str = "") -> str:
        return " ".join(word.text for word in self.model.transcribe(samples, SAMPLE_RATE))


@dataclass(frozen=True)
class _Spoken:
    audio: Samples
    seconds: float
    first_audio_seconds: float
    cut_off: bool
    drafting: Drafting | None


def _session(model: Speaking, label: Label, prompt: Samples, seed: int) -> Any:
    language = label.language if isinstance(model, FlashTts) else None
    return model.speak((prompt, SAMPLE_RATE), language=language, seed=seed)


def _speak(model: Speaking, label: Label, prompt: Samples, seed: int) -> _Spoken:
    started = time.perf_counter()
    session = _session(model, label, prompt, seed)
    session.feed(label.text)
    chunks = session.close()
    if (first := next(chunks, None)) is None:
        raise UserError("the text has no words")
    first_audio = time.perf_counter() - started
    audio = np.concatenate([first, *chunks])
    seconds, drafting = time.perf_counter() - started, getattr(session, "drafting", None)
    return _Spoken(audio, seconds, first_audio, bool(session.cut_offs), drafting)


def evaluate_tts(
    model: Speaking,
    split: Split,
    judge: Recognizer,
    embed_speaker: Callable[[Samples], np.ndarray] | None = None,
    limit: int | None = None,
    seed: int = 0,
    words_per_second: float = 30,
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
            outputs.append(_speak(model, split.labels[index], split.audio(own), seed))
        except UserError as error:
            outputs.append(error)
    latencies: list[Latency] = []
    for index, (own, _), output in zip(indices, prompts, outputs, strict=True):
        if isinstance(output, _Spoken) and output.drafting and len(latencies) < _PACED_TEXTS:
            session = _session(model, split.labels[index], split.audio(own), seed)
            latencies.append(paced_latency(session, split.labels[index].text, words_per_second))

    items: list[dict[str, Any]] = []
    work = zip(indices, prompts, outputs, strict=True)
    for index, (own, rival), output in tracked(work, "judge", len(indices)):
        label = split.labels[index]
        item: dict[str, Any] = {"id": label.id, "text": label.text, "heard": ""}
        item["heard_in_recording"] = judge.transcribe(split.audio(index), label.language)
        items.append(item)
        if isinstance(output, UserError):
            item["refused"] = str(output).partition(";")[0]
            continue
        item["heard"] = judge.transcribe(output.audio, label.language)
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
        "sampling": asdict(model.sampling),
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
    if latencies:
        result |= drafting_summary([output.drafting for output in spoken if output.drafting])
        result |= {"words_per_second": words_per_second} | latency_summary(latencies)
    cut_off = sum(output.cut_off for output in spoken)
    return result | {"cut_off": cut_off, "refused": len(items) - len(spoken), "items": items}
