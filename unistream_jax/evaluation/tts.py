"""Evaluates TTS: synthesizes the test cases, times them, and scores the audio."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.files import read_audio
from unistream_jax.audio.timebase import Samples
from unistream_jax.batching import in_groups
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.latency import timings
from unistream_jax.evaluation.models import ASR_BATCH_SIZE, EvaluationModels, fingerprint_of
from unistream_jax.evaluation.protocols import Protocol, protocol_named
from unistream_jax.evaluation.result import Clip, Result
from unistream_jax.evaluation.result_folder import (
    Journals,
    audio_checksum,
    checksum,
    claim,
    model_fingerprints,
)
from unistream_jax.evaluation.selection import left_out
from unistream_jax.evaluation.tts_cases import (
    Case,
    fingerprints_of,
    given_outputs,
    synthesized_outputs,
)
from unistream_jax.progress import tracked
from unistream_jax.resume import digest
from unistream_jax.serving.pool import slots_for
from unistream_jax.serving.tts import TtsModel
from unistream_jax.torch_models.recognizers import Recognizer
from unistream_jax.torch_models.scoring import SpeakerModel, Utmos
from unistream_jax.torch_models.whisper import Whisper

_RUN_ON_WORDS = 3
_WORST_SIMILARITY, _WORST_UTMOS = 0.0, 1.0  # What a missing output scores.


def evaluate_tts(
    model: TtsModel | Path,
    cases: Sequence[Case],
    models: EvaluationModels,
    protocol: str = "seed-tts",
    *,
    seed: int = 0,
    folder: Path | None = None,
    slots: int | None = None,
    words_per_second: float = 30,
    split: Split | None = None,
) -> Result:
    """Returns the WER, speaker similarity, UTMOS and speed of synthesized speech.

    An output that is missing or was refused counts as all wrong, and gets the worst other scores.

    Args:
        model: A loaded TTS model, or a folder of `<id>.wav` files from another system.
        cases: The texts and voice prompts, as from `cases_of_split` or `cases_of_list`.
        models: The models that score the audio.
        protocol: `seed-tts`, `whisper` or `plain`.
        seed: The seed for sampling.
        folder: A folder for the audio and finished work, from which the same call resumes.
        slots: The batch size. By default it is up to 16.
        words_per_second: The pace at which text arrives, for the latency breakdown.
        split: The cases' split. The result then names it, and counts what the cases leave out.
    """
    rules, notes, speed = protocol_named(protocol), dict[str, Any](), {}
    settings: dict[str, Any] = {"task": "tts"}
    scope = {"task": "tts", "utterances": len(cases), "protocol": rules.name, "seed": seed}
    if isinstance(model, Path):
        files, settings["model"] = given_outputs(model, cases), str(model)
        outputs = {"set of outputs": digest([file and checksum(file) for file in files])}
        journals = claim(folder, lambda: fingerprints_of(cases), scope | outputs)
    else:
        model.speak()  # Refuses a model that was not trained for TTS, before every text fails.
        drawn = {"sampling": asdict(model.sampling), "seed": seed}
        settings |= {"model": model.name, "sampling": drawn["sampling"]}
        inputs = lambda: model_fingerprints(model, folder) | drawn | fingerprints_of(cases)  # noqa: E731
        journals = claim(folder, inputs, scope)
        # All synthesis comes first, since an evaluation model's threads would disturb the timing.
        slots = slots_for(len(cases)) if slots is None else slots
        notes, files = synthesized_outputs(model, cases, seed, slots, journals)
        timed = (case.request() for case, file in zip(cases, files, strict=True) if file)
        measure = functools.partial(timings, model, timed, seed, words_per_second)
        (speed,) = journals("time", words_per_second).complete([""], lambda _: [measure()])

    scorer = _Scorer(cases, files, journals)
    more: dict[str, Any] = {"missing": len(cases) - len(scorer.present)}
    for n, item in enumerate(items := scorer.items):
        item |= notes.get(item["id"], {}) | ({} if n in scorer.present else {"missing": True})
    if split:
        settings["split"], more["left_out"] = split.name, left_out(split, needs_text=True)
    settings |= {"protocol": rules.name, "normalizer": rules.normalizer, "seed": seed}
    if models.asr_model:
        settings["judge"] = models.asr_model.name
        more |= scorer.add_errors(models.asr_model, rules)
    if any(case.voice for case in cases) and models.speaker_model:
        settings["speaker_judge"] = models.speaker_model.name
        more |= scorer.add_similarity(models.speaker_model)
    if models.quality_model:
        settings["quality_judge"] = models.quality_model.name
        scorer.add_utmos(models.quality_model)
    if notes:
        more["cut_off"] = sum(bool(item.get("cut_off")) for item in items)
    return Result(settings, items, more | speed | {"unavailable": models.unavailable}, scorer.clips)


class _Scorer:
    """Each `add_` method adds one evaluation model's scores to the items, and returns totals."""

    def __init__(
        self, cases: Sequence[Case], files: Sequence[Path | None], journals: Journals
    ) -> None:
        self._cases, self._journals = cases, journals
        self._files = {n: file for n, file in enumerate(files) if file}
        fields = "id", "speaker", "prompt", "language", "text"
        self.items = [{name: getattr(case, name) for name in fields} for case in cases]
        self.present: dict[int, str] = {}  # A journal key, which changes if the output does.
        for n in tracked(self._files, "read", len(self._files), "files"):
            with contextlib.suppress(UserError):
                self.present[n] = f"{cases[n].id} {audio_checksum(self._audio(n))}"

    def clips(self, n: int) -> list[Clip]:
        case = self._cases[n]
        output = [Clip("Output", self._audio(n))] if n in self.present else []
        recording = [Clip("Recording", case.recording(), case.words)] if case.recording else []
        return output + recording + ([Clip("Voice prompt", case.voice())] if case.voice else [])

    def add_errors(self, model: Recognizer, rules: Protocol) -> dict[str, Any]:
        if isinstance(model, Whisper) and rules.name == "seed-tts":
            model = model.as_in_seed_tts()
        cases, settings = self._cases, [fingerprint_of(model), rules.name == "seed-tts"]

        def transcribe(audio: Callable[[int], Samples], todo: list[int]) -> Iterator[str]:
            for batch in in_groups(todo, lambda _: 1, ASR_BATCH_SIZE):
                languages = [cases[n].language for n in batch]
                yield from model.transcribe([*map(audio, batch)], languages)

        texts = self._stored("words", settings, self.present, lambda x: transcribe(self._audio, x))
        for n, (case, item) in enumerate(zip(cases, self.items, strict=True)):
            text = texts.get(n, "")
            item |= {"heard": text} | rules.errors(case.text, text, case.language)
        totals: dict[str, Any] = {"run_on": sum(x["run_on"] >= _RUN_ON_WORDS for x in self.items)}
        if recorded := {n: case.id for n, case in enumerate(cases) if case.recording}:
            compute = functools.partial(transcribe, lambda n: cases[n].recording())  # type: ignore[misc]
            texts = self._stored("recordings", settings, recorded, compute)
            errors = [rules.errors(cases[n].text, x, cases[n].language) for n, x in texts.items()]
            totals |= {f"recordings_{k}": x for k, x in metrics.scores(errors, rules.name).items()}
            if len(recorded) < len(cases):
                totals["recordings"] = len(recorded)
        return totals

    def add_similarity(self, model: SpeakerModel) -> dict[str, float]:
        """Compares each output with its voice prompt, and with a distractor."""
        cases = self._cases

        def compare(todo: list[int]) -> Iterator[list[float]]:
            for n in todo:
                output, others = model.embed(self._audio(n)), (cases[n].voice, cases[n].distractor)
                yield [float(np.nan_to_num(output @ model.embed(x()))) for x in others if x]

        keys = {n: f"{key} {cases[n].prompt}" for n, key in self.present.items() if cases[n].voice}
        cosines = self._stored("voices", fingerprint_of(model), keys, compare)
        for n in (n for n, case in enumerate(cases) if case.voice):
            self.items[n]["similarity"] = cosines.get(n, [_WORST_SIMILARITY])[0]
        pairs = sum(case.distractor is not None for case in cases)
        nearer = sum(pair[0] > pair[-1] for pair in cosines.values())
        return {"nearer_own_voice_percent": round(100 * nearer / pairs, 2)} if pairs else {}

    def add_utmos(self, model: Utmos) -> None:
        def rate(todo: list[int]) -> Iterator[float]:
            return (model.rate(self._audio(n)) for n in todo)

        scores = self._stored("quality", fingerprint_of(model), self.present, rate)
        for n, item in enumerate(self.items):
            item["utmos"] = scores.get(n, _WORST_UTMOS)

    def _audio(self, n: int) -> Samples:
        return read_audio(self._files[n], 3600)

    def _stored(
        self, name: str, settings: Any, keys: dict[int, str], compute: Callable[[list[int]], Any]
    ) -> dict[int, Any]:
        """Returns a value for each case in `keys`, from the journal or else from `compute`."""
        numbers, journal = list(keys), self._journals(name, settings)
        found = journal.complete([*keys.values()], lambda x: compute([numbers[i] for i in x]))
        return dict(zip(numbers, found, strict=True))
