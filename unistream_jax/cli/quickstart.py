"""`unistream quickstart`"""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from unistream_jax.cli.output import local_path

_SCORING = (
    "--split test-sentences --judge facebook/wav2vec2-base-960h --speakers resemblyzer "
    "--quality none"
)


@dataclass(frozen=True)
class Quickstart:
    """Train a small model that transcribes and speaks. Needs no data set."""

    overrides: Positional[tuple[str, ...]] = ()
    """Settings to change, as in: tts.training.steps=3000"""
    workdir: Path = Path("runs/quickstart")

    def run(self) -> None:
        from unistream_jax.recipes.overrides import apply_overrides
        from unistream_jax.recipes.runner import run_experiment
        from unistream_jax.unistream.quickstart_report import make_showcase, require_room
        from unistream_jax.unistream.recipes import quickstart

        require_room(local_path(self.workdir))
        run = run_experiment(apply_overrides(quickstart(), self.overrides), self.workdir)
        show = make_showcase(run)
        asr, tts = show.asr, show.tts

        print("\nWhat it heard in unseen audio")
        for item in asr["items"][:4]:
            print(f"  said:  {item['text']}\n  heard: {item['heard']}")
        print(
            "\nHeld-out scores\n"
            f"  Listening: {asr['wer']:.1f}% WER on {asr['words']} words in random order, emission "
            f"delay {asr.get('emission_delay_seconds')} s, "
            f"real-time factor {asr['real_time_factor']}\n"
            f"  Speaking:  {tts['wer']:.1f}% WER on {tts['utterances']} sentences as it hears them "
            f"itself, real-time factor {tts.get('real_time_factor')}"
        )
        print("\nIts spoken samples")
        for path, text in show.samples.items():
            print(f"  {path}: {text}")

        print(f"\nA report to look at and listen to\n  {show.report}")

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
        print("The last one asks outside judges, and needs the 'judges' extra.")
