"""Scores synthesis: makes the speech, times it, and has outside judges rate it."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from unistream_jax.audio.files import read_audio, write_audio
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.batching import in_groups
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.journal import journalled
from unistream_jax.evaluation.latency import timings
from unistream_jax.evaluation.panel import Panel
from unistream_jax.evaluation.protocols import Protocol, protocol_named
from unistream_jax.evaluation.result import Clip, Result
from unistream_jax.evaluation.tts_cases import Case
from unistream_jax.judges.whisper import Whisper
from unistream_jax.locations import scratch_folder
from unistream_jax.progress import tracked
from unistream_jax.streaming.model import StreamingModel
from unistream_jax.streaming.pool import slots_for
from unistream_jax.streaming.speaking import Order, Speaking

_RUN_ON_WORDS, _JUDGED_AT_ONCE = 3, 16
_WORST = {"similarity": 0.0, "utmos": 1.0}  # What a missing output scores.


@dataclass
class OwnEars:
    """The model as its own judge. It needs no torch, and flatters the model."""

    model: StreamingModel
    name: str = "the model itself"

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str]) -> list[str]:
        heard = self.model.transcribe_all(([clip] for clip in clips), _JUDGED_AT_ONCE)
        return [" ".join(word.text for word in served.output) for served in heard]


def evaluate_tts(
    model: Speaking | Path,
    cases: Sequence[Case],
    panel: Panel,
    protocol: str = "seed-tts",
    *,
    seed: int = 0,
    folder: Path | None = None,
    slots: int | None = None,
    words_per_second: float = 30,
) -> Result:
    """`model` may also be a folder of `<id>.wav` that something else has made.

    An output that is missing or was refused counts as all wrong, and gets the worst other scores.
    """
    rules, notes, speed = protocol_named(protocol), {}, {}
    settings: dict[str, Any] = {"task": "tts"}
    if isinstance(model, Path):
        outputs, settings["model"] = model, str(model)
        if not outputs.is_dir():
            raise UserError(f"{outputs}: no such folder")
    else:
        # All speech first: a judge's threads would disturb the timing.
        outputs = (folder or scratch_folder()) / "audio"
        settings |= {"model": model.name, "sampling": asdict(model.sampling)}
        notes = _speak(
            model, cases, outputs, seed, slots_for(len(cases)) if slots is None else slots, folder
        )
        timed = (_order(model, case) for case in cases if _file(outputs, case).exists())
        measure = functools.partial(timings, model, timed, seed, words_per_second)
        (speed,) = journalled(folder, "time", words_per_second, [""], lambda _: [measure()])

    items = [
        {name: getattr(case, name) for name in ("id", "speaker", "prompt", "language", "text")}
        | notes.get(case.id, {})
        for case in cases
    ]
    jury = _Jury(cases, outputs, folder)
    more = {"missing": len(cases) - len(jury.present)}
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


def _file(outputs: Path, case: Case) -> Path:
    name = (
        quote(case.id, safe=" ()+,=@", errors="surrogatepass")
        if "/" in case.id or "\0" in case.id
        else case.id
    )
    short = (
        name
        if len(name.encode(errors="replace")) < 200
        else f"{name[-40:]}-{zlib.crc32(ascii(name).encode())}"
    )
    return outputs / f"{short}.wav"


def _order(model: Speaking, case: Case) -> Order:
    return Order(
        case.text, (case.voice(), SAMPLE_RATE) if case.voice else None, case.language or None
    )


def _speak(
    model: Speaking,
    cases: Sequence[Case],
    outputs: Path,
    seed: int,
    slots: int,
    folder: Path | None,
) -> dict[str, dict[str, Any]]:
    """What went wrong with each case, if anything. An output that was deleted stays missing."""
    model.speak()  # Refuses a model that cannot speak, before each text fails for that reason.

    def speak(todo: list[int]) -> Iterator[dict[str, Any]]:
        orders = (_order(model, cases[n]) for n in todo)
        for n, served in zip(todo, model.synthesize_all(orders, slots, seed), strict=True):
            if served.output and not served.error:
                write_audio(_file(outputs, cases[n]), np.concatenate(served.output))
                yield {"cut_off": True} if served.cut_offs else {}
            else:
                yield {"refused": str(served.error or "the text has no words").partition(";")[0]}

    names = [case.id for case in cases]
    return dict(zip(names, journalled(folder, "speak", None, names, speak), strict=True))


Verdict = tuple[dict[str, Any], dict[str, Any]]  # The judge's name, and figures.


class _Jury:
    """Each method adds one judge's scores to the items."""

    def __init__(self, cases: Sequence[Case], outputs: Path, folder: Path | None) -> None:
        self._cases, self._outputs, self._folder = cases, outputs, folder
        self.present: dict[int, str] = {}  # With a key that changes if the output does.
        for n in tracked(range(len(cases)), "read", len(cases)):
            with contextlib.suppress(UserError):
                self.present[n] = f"{cases[n].id} {zlib.crc32(self.audio(n).tobytes())}"

    def audio(self, n: int) -> Samples:
        return read_audio(_file(self._outputs, self._cases[n]), 3600)

    def words(self, panel: Panel, rules: Protocol, items: list[dict[str, Any]]) -> Verdict:
        if (judge := panel.recognizer) is None:
            return {}, {}
        if isinstance(judge, Whisper) and rules.name == "seed-tts":
            judge = judge.as_in_seed_tts()
        cases, named = self._cases, [judge.name, rules.name == "seed-tts"]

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
        cosines, figures = self._asked("voices", judge.name, keys, compare), {}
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
            judge.name,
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
        )
        return dict(zip(numbers, found, strict=True))
