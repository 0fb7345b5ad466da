"""Scores synthesis: makes the speech, times it, and has outside judges rate it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.files import read_audio
from unistream_jax.audio.timebase import Samples
from unistream_jax.batching import in_groups
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.fingerprints import audio_checksum, checksum, judge_fingerprint
from unistream_jax.evaluation.journal import digest, journalled
from unistream_jax.evaluation.latency import timings
from unistream_jax.evaluation.panel import Panel
from unistream_jax.evaluation.protocols import Protocol, protocol_named
from unistream_jax.evaluation.result import Clip, Result
from unistream_jax.evaluation.result_folder import claim
from unistream_jax.evaluation.scored_split import left_out
from unistream_jax.evaluation.tts_cases import Case, fingerprints_of
from unistream_jax.evaluation.tts_outputs import given_outputs, spoken_outputs
from unistream_jax.progress import tracked
from unistream_jax.serving.pool import slots_for
from unistream_jax.serving.tts import TtsModel
from unistream_jax.torch_models.whisper import Whisper
from unistream_jax.unistream.session import StreamingModel

_RUN_ON_WORDS, _JUDGED_AT_ONCE = 3, 16
_WORST = {"similarity": 0.0, "utmos": 1.0}  # What a missing output scores.


@dataclass
class OwnEars:
    """The model as its own judge. It needs no torch, and flatters the model."""

    model: StreamingModel
    name: str = "the model itself"

    @property
    def fingerprint(self) -> str:
        return self.model.fingerprint

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str]) -> list[str]:
        heard = self.model.transcribe_all(([clip] for clip in clips), _JUDGED_AT_ONCE)
        return [" ".join(word.text for word in served.output) for served in heard]


def evaluate_tts(
    model: TtsModel | Path,
    cases: Sequence[Case],
    panel: Panel,
    protocol: str = "seed-tts",
    *,
    seed: int = 0,
    folder: Path | None = None,
    slots: int | None = None,
    words_per_second: float = 30,
    split: Split | None = None,
) -> Result:
    """`model` may also be a folder of `<id>.wav` that something else has made.

    An output that is missing or was refused counts as all wrong, and gets the worst other scores.
    The result names the `split` that the cases are from, and what they leave out of it.
    """
    rules, notes, speed = protocol_named(protocol), dict[str, Any](), {}
    settings: dict[str, Any] = {"task": "tts"}
    scope = {"task": "tts", "utterances": len(cases), "protocol": rules.name, "seed": seed}
    if isinstance(model, Path):
        files, settings["model"] = given_outputs(model, cases), str(model)
        made = {"set of outputs": digest([file and checksum(file) for file in files])}
        inputs = claim(folder, lambda: fingerprints_of(cases), scope | made)
    else:
        model.speak()  # Refuses a model that cannot speak, before each text fails for that reason.
        sampling = asdict(model.sampling)
        settings |= {"model": model.name, "sampling": sampling}
        drawn = {"sampling": sampling, "seed": seed}
        inputs = claim(
            folder, lambda: {"model": model.fingerprint} | drawn | fingerprints_of(cases), scope
        )
        # All speech first: a judge's threads would disturb the timing.
        slots = slots_for(len(cases)) if slots is None else slots
        notes, files = spoken_outputs(model, cases, seed, slots, folder, inputs)
        timed = (case.order() for case, file in zip(cases, files, strict=True) if file)
        measure = functools.partial(timings, model, timed, seed, words_per_second)
        (speed,) = journalled(folder, "time", words_per_second, [""], lambda _: [measure()], inputs)

    items = [
        {name: getattr(case, name) for name in ("id", "speaker", "prompt", "language", "text")}
        | notes.get(case.id, {})
        for case in cases
    ]
    jury = _Jury(cases, files, folder, inputs)
    more: dict[str, Any] = {"missing": len(cases) - len(jury.present)}
    if split:
        settings["split"], more["left_out"] = split.name, left_out(split, needs_text=True)
    for n in set(range(len(cases))) - jury.present.keys():
        items[n]["missing"] = True
    settings |= {"protocol": rules.name, "normalizer": rules.normalizer, "seed": seed}
    for rate in (jury.words, jury.voices, jury.quality):
        named, figures = rate(panel, rules, items)
        settings, more = settings | named, more | figures
    if notes:
        more["cut_off"] = sum(bool(item.get("cut_off")) for item in items)

    def clips(n: int) -> list[Clip]:
        case = cases[n]
        made = [Clip("Output", jury.audio(n))] if n in jury.present else []
        recording = [Clip("Recording", case.recording(), case.words)] if case.recording else []
        return made + recording + ([Clip("Voice prompt", case.voice())] if case.voice else [])

    return Result(settings, items, more | speed | {"unavailable": panel.unavailable}, clips)


Verdict = tuple[dict[str, Any], dict[str, Any]]  # The judge's name, and figures.


class _Jury:
    """Each method adds one judge's scores to the items."""

    def __init__(
        self, cases: Sequence[Case], files: Sequence[Path | None], folder: Path | None, inputs: str
    ) -> None:
        self._cases, self._folder, self._inputs = cases, folder, inputs
        self._files = {n: file for n, file in enumerate(files) if file}
        self.present: dict[int, str] = {}  # With a key that changes if the output does.
        for n in tracked(self._files, "read", len(self._files)):
            with contextlib.suppress(UserError):
                self.present[n] = f"{cases[n].id} {audio_checksum(self.audio(n))}"

    def audio(self, n: int) -> Samples:
        return read_audio(self._files[n], 3600)

    def words(self, panel: Panel, rules: Protocol, items: list[dict[str, Any]]) -> Verdict:
        if (judge := panel.recognizer) is None:
            return {}, {}
        if isinstance(judge, Whisper) and rules.name == "seed-tts":
            judge = judge.as_in_seed_tts()
        cases, named = self._cases, [judge_fingerprint(judge), rules.name == "seed-tts"]

        def hear(audio: Callable[[int], Samples], numbers: list[int]) -> Iterator[str]:
            for group in in_groups(numbers, lambda _: 1, _JUDGED_AT_ONCE):
                yield from judge.transcribe(
                    [*map(audio, group)], [cases[n].language for n in group]
                )

        heard = self._asked("words", named, self.present, functools.partial(hear, self.audio))
        for n, (case, item) in enumerate(zip(cases, items, strict=True)):
            text = heard.get(n, "")
            item |= {"heard": text} | rules.errors(case.text, text, case.language)
        figures = {"run_on": sum(item["run_on"] >= _RUN_ON_WORDS for item in items)}
        if recorded := {n: case.id for n, case in enumerate(cases) if case.recording}:
            listen = functools.partial(hear, lambda n: cases[n].recording())  # type: ignore[misc]
            true = self._asked("recordings", named, recorded, listen)
            errors = [
                rules.errors(cases[n].text, text, cases[n].language) for n, text in true.items()
            ]
            figures |= {f"recordings_{k}": x for k, x in metrics.scores(errors, rules.name).items()}  # type: ignore[misc]
            if len(recorded) < len(cases):
                figures["recordings"] = len(recorded)
        return {"judge": judge.name}, figures

    def voices(self, panel: Panel, rules: Protocol, items: list[dict[str, Any]]) -> Verdict:
        """The cosine to the voice prompt, and to a rival voice."""
        cases = self._cases
        if not any(case.voice for case in cases) or (judge := panel.speaker_judge) is None:
            return {}, {}

        def compare(numbers: list[int]) -> Iterator[list[float]]:
            for n in numbers:
                made, others = judge.embed(self.audio(n)), (cases[n].voice, cases[n].rival)
                yield [float(np.nan_to_num(made @ judge.embed(x()))) for x in others if x]

        keys = {n: f"{key} {cases[n].prompt}" for n, key in self.present.items() if cases[n].voice}
        cosines, figures = self._asked("voices", judge_fingerprint(judge), keys, compare), {}
        for n in (n for n, case in enumerate(cases) if case.voice):
            items[n]["similarity"] = cosines.get(n, [_WORST["similarity"]])[0]
        if rivals := sum(case.rival is not None for case in cases):
            nearer = sum(pair[0] > pair[-1] for pair in cosines.values())
            figures["nearer_own_voice_percent"] = round(100 * nearer / rivals, 2)
        return {"speaker_judge": judge.name}, figures

    def quality(self, panel: Panel, rules: Protocol, items: list[dict[str, Any]]) -> Verdict:
        if (judge := panel.quality_judge) is None:
            return {}, {}
        rated = self._asked(
            "quality",
            judge_fingerprint(judge),
            self.present,
            lambda todo: (judge.rate(self.audio(n)) for n in todo),
        )
        for n, item in enumerate(items):
            item["utmos"] = rated.get(n, _WORST["utmos"])
        return {"quality_judge": judge.name}, {}

    def _asked(
        self, name: str, judge: Any, keys: dict[int, str], ask: Callable[[list[int]], Iterator[Any]]
    ) -> dict[int, Any]:
        numbers = list(keys)
        found = journalled(
            self._folder,
            name,
            judge,
            [*keys.values()],
            lambda todo: ask([numbers[i] for i in todo]),
            self._inputs,
        )
        return dict(zip(numbers, found, strict=True))
