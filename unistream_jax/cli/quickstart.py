"""The command `unistream quickstart`."""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from unistream_jax.cli.output import local_path
from unistream_jax.pages.text import text_table
from unistream_jax.registry import system_module

_SCORING = (
    "--split test-sentences --judge facebook/wav2vec2-base-960h --speakers resemblyzer "
    "--quality none"
)


@dataclass(frozen=True)
class Quickstart:
    """Train a small ASR and TTS model on synthetic speech. It needs no data set."""

    overrides: Positional[tuple[str, ...]] = ()
    """Settings to change, as in: tts.training.steps=3000"""
    workdir: Path = Path("runs/quickstart")
    """The work folder. The same command again resumes there."""

    def run(self) -> None:
        from unistream_jax.compilation import compilation_cache
        from unistream_jax.recipes.overrides import apply_overrides
        from unistream_jax.recipes.runner import run_experiment
        from unistream_jax.train.allocator import prepare_process

        prepare_process()
        reports = system_module("unistream", "quickstart_report")
        reports.require_room(local_path(self.workdir))
        experiment = system_module("unistream", "recipes").quickstart()
        with compilation_cache():
            run = run_experiment(apply_overrides(experiment, self.overrides), self.workdir)
            show = reports.write_report(run)
        asr, tts = show.asr, show.tts

        print("\nASR on unseen audio")
        for item in asr["items"][:4]:
            print(f"  reference:  {item['text']}\n  hypothesis: {item['heard']}")
        header = "test set", "utterances", "WER (%)", "emission delay (s)", "real-time factor"
        sets = {"ASR, random word orders": asr, "TTS, by its own ASR": tts}
        keys = "utterances", "wer", "emission_delay_seconds", "real_time_factor"
        rows = (
            [name, *(str(result.get(key, "")) for key in keys)] for name, result in sets.items()
        )
        print(f"\n{text_table(header, rows)}\n\nTTS samples")
        for path, text in show.samples.items():
            print(f"  {path}: {text}")

        print(f"\nA report with charts and audio\n  {show.report}")

        installed = os.path.relpath(Path(sys.executable).with_name("unistream"))
        program = "unistream" if shutil.which("unistream") else installed
        model, out = ("--model", show.model), self.workdir / "hello.wav"
        text = next(iter(show.samples.values()))
        print(f"\nTry next (it knows only the words in {show.vocabulary})")
        for command in (
            ("speak", *model, "--voice", show.voices[0], "--text", text, "--out", out),
            ("transcribe", *model, "--json", out),
            ("eval", "tts", *model, "--data", show.data, *_SCORING.split()),
        ):
            print("  " + shlex.join([program, *map(str, command)]))
        print("The last one uses pretrained evaluation models, and needs the 'judges' extra.")
