"""The quickstart's last step: scores, audio samples and an HTML report."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.timebase import Samples
from unistream_jax.corpus.synthetic import VOICES
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import UserError
from unistream_jax.evaluation.asr import evaluate_asr
from unistream_jax.evaluation.models import EvaluationModels, SelfRecognizer
from unistream_jax.evaluation.report import sections, training_curves
from unistream_jax.evaluation.result import REPORT, Result
from unistream_jax.evaluation.result_folder import is_own_audio, write_own_audio
from unistream_jax.evaluation.tts import evaluate_tts
from unistream_jax.evaluation.tts_cases import cases_of_split
from unistream_jax.folders import write_whole
from unistream_jax.pages.html import is_page, tag, write_page
from unistream_jax.recipes.experiment import Run
from unistream_jax.recipes.runner import WORK_FOLDER
from unistream_jax.unistream.session import load

_SAMPLES = 4
_VOCABULARY, _TITLE = "vocabulary.txt", "Uni-Stream quickstart"


@dataclass(frozen=True)
class QuickstartReport:
    """The results, and the paths of what was written."""

    model: Path
    data: Path
    asr: Result
    tts: Result
    voices: list[Path]
    samples: dict[Path, str]
    vocabulary: Path
    report: Path


def require_room(workdir: Path) -> None:
    """Refuses a new work folder in which a user's file has a name that the quickstart needs."""
    if (taken := _places(workdir)) and not (workdir / WORK_FOLDER.header).exists():
        raise UserError(
            f"{taken[0]}: the quickstart writes a file of this name; "
            "move yours away, or choose another --workdir"
        )


def _places(workdir: Path) -> list[Path]:
    names = [_VOCABULARY, REPORT, *(f"voices/{voice}.wav" for voice in VOICES)]
    names += [f"samples/{n + 1}-{voice}.wav" for n in range(_SAMPLES) for voice in VOICES]
    places = [workdir / name for name in names]
    blocked = [path.parent for path in places if path.parent.is_file()]
    return [*blocked, *filter(os.path.lexists, places)]


def _free(path: Path, is_ours: Callable[[Path], bool]) -> Path:
    """Returns the path, or a numbered one if a user's file has appeared there since the start."""
    numbered = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    names = itertools.chain([path], numbered)
    return next(name for name in names if not os.path.lexists(name) or is_ours(name))


def write_report(run: Run) -> QuickstartReport:
    """Scores the exported model on unseen texts, and writes voices, samples and the word list."""
    model, data = load(run.output("export")), DataSet(run.output("corpus"))
    words = "".join(f"{word}\n" for word in sorted(model.text.vocabulary or ())).encode()
    vocabulary = _free(run.workdir / _VOCABULARY, lambda x: x.is_file() and x.read_bytes() == words)
    write_whole(vocabulary, words)

    def store(name: str, audio: Samples) -> Path:
        write_own_audio(path := _free(run.workdir / name, is_own_audio), audio)
        return path

    held_out, voices = data["validation"], {}
    for index, label in sorted(enumerate(held_out.labels), key=lambda item: -item[1].samples):
        if label.speaker not in voices:
            voices[label.speaker] = store(f"voices/{label.speaker}.wav", held_out.audio(index))

    sentences, samples = data["test-sentences"], {}
    for number, label in enumerate(sentences.labels[:_SAMPLES], start=1):
        audio = model.synthesize(label.text, voices.get(label.speaker))
        samples[store(f"samples/{number}-{label.speaker}.wav", audio)] = label.text
    asr = evaluate_asr(model, data["test-words"])
    models = EvaluationModels(SelfRecognizer(model), "none", "none")
    tts = evaluate_tts(model, cases_of_split(sentences), models, "plain")
    stages = [stage.name for stage in run.experiment.training_stages]
    report = _free(run.workdir / REPORT, lambda path: is_page(path, _TITLE))
    body = [tag("h2", "Training"), training_curves(run.workdir, stages)]
    body += [tag("h2", "ASR on unseen random word orders"), *sections(asr)]
    body += [tag("h2", "TTS on unseen sentences"), *sections(tts)]
    write_page(report, _TITLE, body)
    files = sorted(voices.values()), samples, vocabulary, report
    return QuickstartReport(run.output("export"), data.folder, asr, tts, *files)
