"""What the quickstart leaves to look at and listen to."""

from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.files import write_audio
from unistream_jax.data.shards import DataSet
from unistream_jax.evaluation.asr import evaluate_asr
from unistream_jax.evaluation.panel import Panel
from unistream_jax.evaluation.report import sections, training_curves
from unistream_jax.evaluation.result import REPORT, Result
from unistream_jax.evaluation.tts import OwnEars, evaluate_tts
from unistream_jax.evaluation.tts_cases import cases_of_split
from unistream_jax.pages.html import tag, write_page
from unistream_jax.recipes.experiment import Run
from unistream_jax.streaming.loading import load

_SAMPLES = 4


@dataclass(frozen=True)
class Showcase:
    model: Path
    data: Path
    asr: Result
    tts: Result
    voices: list[Path]
    samples: dict[Path, str]
    vocabulary: Path
    report: Path


def make_showcase(run: Run) -> Showcase:
    """Scores the exported model on unseen texts, and writes voices, samples and the word list."""
    model, data = load(run.output("export")), DataSet(run.output("corpus"))
    vocabulary = run.workdir / "vocabulary.txt"
    vocabulary.write_text("".join(f"{word}\n" for word in sorted(model.text.vocabulary or ())))

    held_out, voices = data["validation"], {}
    for index, label in sorted(enumerate(held_out.labels), key=lambda item: -item[1].samples):
        if label.speaker not in voices:
            voices[label.speaker] = run.workdir / "voices" / f"{label.speaker}.wav"
            write_audio(voices[label.speaker], held_out.audio(index))

    sentences, samples = data["test-sentences"], {}
    for number, label in enumerate(sentences.labels[:_SAMPLES], start=1):
        path = run.workdir / "samples" / f"{number}-{label.speaker}.wav"
        write_audio(path, model.synthesize(label.text, voices.get(label.speaker)))
        samples[path] = label.text
    asr = evaluate_asr(model, data["test-words"])
    tts = evaluate_tts(
        model, cases_of_split(sentences), Panel(OwnEars(model), "none", "none"), "plain"
    )
    stages, report = [stage.name for stage in run.experiment.training_stages], run.workdir / REPORT
    body = [tag("h2", "Training"), training_curves(run.workdir, stages)]
    body += [tag("h2", "Listening to unseen random word orders"), *sections(asr)]
    body += [tag("h2", "Speaking unseen sentences"), *sections(tts)]
    write_page(report, "Uni-Stream quickstart", body)
    files = sorted(voices.values()), samples, vocabulary, report
    return Showcase(run.output("export"), data.folder, asr, tts, *files)
