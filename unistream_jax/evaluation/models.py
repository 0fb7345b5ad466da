"""The models that score an evaluation's audio: an ASR model, a speaker model and a MOS model."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.mel import clip_mel_magnitudes, mel_edges
from unistream_jax.audio.timebase import Samples
from unistream_jax.corpus.synthetic import resonances
from unistream_jax.data.labels import Label
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.protocols import PROTOCOLS
from unistream_jax.evaluation.result_folder import checksum
from unistream_jax.progress import say
from unistream_jax.serving.model import AsrModel
from unistream_jax.torch_models.recognizers import Recognizer, open_recognizer
from unistream_jax.torch_models.scoring import (
    SeedSimilarity,
    SpeakerModel,
    Utmos,
    open_speaker_model,
)
from unistream_jax.torch_models.whisper import Whisper

ASR_BATCH_SIZE = 16


@dataclass
class EvaluationModels:
    """The evaluation models. Each is given as a name, as "none", or as the model itself.

    The defaults are those of the Uni-Stream paper. A model is loaded on first use, and one that
    cannot be loaded costs only its own metrics.

    Attributes:
        asr: Whisper or wav2vec2, by hub id or folder; or `hums`, for the toy corpus.
        speaker: `wavlm-large-ecapa`, `resemblyzer`, or a WavLM x-vector model.
        quality: `utmos`.
        unavailable: The reason for each model that could not be loaded.
    """

    asr: str | Recognizer = "openai/whisper-large-v3"
    speaker: str | SpeakerModel = SeedSimilarity.name
    quality: str | Utmos = Utmos.name
    unavailable: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.quality, str) and self.quality not in (Utmos.name, "none"):
            raise UserError(f"the MOS model is utmos or none, not '{self.quality}'")

    @functools.cached_property
    def asr_model(self) -> Recognizer | None:
        return (
            HumRecognizer()
            if self.asr == HumRecognizer.name
            else self._open(self.asr, open_recognizer)
        )

    @functools.cached_property
    def speaker_model(self) -> SpeakerModel | None:
        return self._open(self.speaker, open_speaker_model)

    @functools.cached_property
    def quality_model(self) -> Utmos | None:
        return self._open(self.quality, lambda _: Utmos())

    def fingerprints(self) -> dict[str, str]:
        """Returns the ASR and speaker models' fingerprints, under their keys in a result."""
        models = {"judge": self.asr_model, "speaker_judge": self.speaker_model}
        return {key: fingerprint_of(model) for key, model in models.items() if model}

    def _open(self, model: Any, open_named: Callable[[str], Any]) -> Any:
        if not isinstance(model, str):
            return model
        try:
            return None if model == "none" else open_named(model)
        except UserError as error:
            self.unavailable[model] = str(error).removeprefix(f"{model}: ")
            say(f"warning: {model} and its figures are left out: {self.unavailable[model]}")
            return None


def fingerprint_of(model: Any) -> str:
    """Returns the model's name, with its own fingerprint, its folder's checksum or its revision."""
    if own := getattr(model, "fingerprint", None):
        return f"{model.name} {own}"
    if (Path(model.name) / "config.json").is_file():
        return f"{model.name} {checksum(Path(model.name))}"
    if model.name.count("/") == 1:
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(model.name, "config.json"), str):
            return f"{model.name} {Path(cached).parent.name}"
    return model.name


@dataclass
class SelfRecognizer:
    """A model's own ASR, used to score its TTS. It needs no torch, and flatters the model."""

    model: AsrModel
    name: str = "the model itself"

    @property
    def fingerprint(self) -> str:
        return self.model.fingerprint

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str]) -> list[str]:
        results = self.model.transcribe_all(([clip] for clip in clips), ASR_BATCH_SIZE)
        return [" ".join(word.text for word in result.output) for result in results]


class TranscriptScorer:
    """Gives the error rates of resynthesized or converted audio, and those of its source."""

    def __init__(self, model: Recognizer) -> None:
        self.model = model
        self.protocol = rules = PROTOCOLS["whisper" if isinstance(model, Whisper) else "plain"]
        self.settings = {
            "judge": model.name,
            "protocol": rules.name,
            "normalizer": rules.normalizer,
        }

    def transcribe(
        self, label: Label, source: Samples, outputs: Sequence[Samples]
    ) -> list[dict[str, Any]]:
        """Returns the reference and the hypothesis of the source, and then of each output.

        Without a transcript, the source's hypothesis is the reference.
        """
        texts = self.model.transcribe([source, *outputs], [label.language] * (1 + len(outputs)))
        return [{"text": label.text or texts[0], "heard": text} for text in texts]

    def count_errors(self, items: Sequence[dict[str, Any]]) -> dict[str, float]:
        """Adds error counts to the items, and returns the error rates of their sources."""
        for item in items:
            for each in (item, item["source"], *item.get("rounds", ())):
                each |= self.protocol.errors(each["text"], each["heard"], item["language"])
        rates = metrics.scores([item["source"] for item in items])
        return {f"source_{name}": rate for name, rate in rates.items()}


_STEADY_FRAMES = 8


class HumRecognizer:
    """A word is a resonance that holds for a tenth of a second."""

    name = "hums"

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str]) -> list[str]:
        return list(map(self.transcribe_clip, clips, languages))

    def transcribe_clip(self, samples: Samples, language: str = "") -> str:
        mel, words = clip_mel_magnitudes(samples), resonances(language)
        bands = [np.abs(mel_edges()[1:-1] - hertz) < 200 for hertz in words.values()]
        levels = np.stack([mel[:, band].max(axis=1) for band in bands], axis=1)
        loud = levels.max(axis=1) > 0.2 * levels.max()
        runs = itertools.groupby(np.where(loud, levels.argmax(axis=1), -1))
        held = (index for index, run in runs if index >= 0 and len([*run]) >= _STEADY_FRAMES)
        return " ".join([*words][index] for index in held)
