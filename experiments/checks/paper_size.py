"""Runs the paper's final experiment from import to export at the full 1.5B size, on a CPU.

    python experiments/checks/paper_size.py LibriSpeech/test-clean --workdir runs/paper_size

The checkpoint is random, so the transcript and the speech mean nothing; the clips are real. LoRA
and short rows make it fit 24 GB. It needs the `judges` extra to align the clips, and 35 GB of disk.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import soundfile

from unistream_jax.corpus.readers.formats import reader
from unistream_jax.data.utterance import Utterance
from unistream_jax.speech.vibevoice import VibeVoiceConfig
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.config import ModelConfig
from unistream_jax.unistream.layouts import StockLayout
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.weights.import_export import export_to_transformers
from unistream_jax.weights.model_folder import ModelFolder

EXPERIMENT = Path(__file__).parents[1] / "paper/unified_tts_teacher.py"
CORPORA = "emilia", "gigaspeech", "librispeech"
CLIPS, LONGEST_SECONDS, STEPS = 8, 6, 3


def unistream(*arguments: object) -> str:
    started = time.perf_counter()
    command = [sys.executable, "-m", "unistream_jax", *map(str, arguments)]
    output = subprocess.check_output(command, text=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"{arguments[0]}: {time.perf_counter() - started:.0f} s; peak so far {peak:.1f} GB")
    return output.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("librispeech", type=Path, help="one of its splits")
    parser.add_argument("--workdir", type=Path, required=True, help="where everything is written")
    options = parser.parse_args()
    work = options.workdir.absolute()
    work.mkdir(parents=True, exist_ok=True)

    found = [x for x in reader("librispeech")(options.librispeech) if isinstance(x, Utterance)]
    clips = [x for x in found if soundfile.info(str(x.audio)).duration < LONGEST_SECONDS]
    for number, corpus in enumerate(CORPORA):
        rows = (
            {"audio": str(Path(str(x.audio)).absolute()), "text": x.text, "speaker": x.speaker}
            for x in clips[number * CLIPS :][:CLIPS]
        )
        (manifest := work / f"{corpus}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        if not (out := work / "data" / corpus).exists():
            unistream("prepare", manifest, "--format=jsonl", "--validation-share=0", "--out", out)

    if not (checkpoint := work / "checkpoint").exists():
        config = ModelConfig(VibeVoiceConfig(), PRESETS["1.5b"], tts=StockLayout())
        text = TextTokenizer.train([word for x in found for word in x.text.lower().split()], 2000)
        model = ModelFolder.random(vars(config), text, config.unistream.special_tokens.eos)
        export_to_transformers(model, checkpoint)

    stage_settings = f"training.steps={STEPS}", "training.log_every=1", "lora.rank=8"
    stage_settings += ("training.remat=full",)
    changes = [f"{stage}.{x}" for stage in ("tts", "unified") for x in stage_settings]
    for task in ("tts.tts", "unified.tts", "unified.asr"):
        changes += [f"{task}.rows=1", f"{task}.row_length=128", f"{task}.layout.window=48"]
    changes += [f"{stage}.tts.layout.voice_frames=16" for stage in ("tts", "unified")]
    places = "--data", work / "data", "--workdir", work / "run"
    export = unistream("train", EXPERIMENT, *places, f"vibevoice.source={checkpoint}", *changes)
    for stage in ("tts", "unified"):
        lines = (work / "run" / stage / "metrics.jsonl").read_text().splitlines()
        print(f"{stage}: losses", *(f"{json.loads(line)['loss']:.3f}" for line in lines))

    clip, spoken = clips[-1].audio, work / "spoken.wav"
    print(f"transcript: {unistream('transcribe', '--model', export, clip)[:200]!r}")
    unistream("speak", "--model", export, "--voice", clip, "--text", "it is", "--out", spoken)
    audio, rate = soundfile.read(spoken)
    print(f"speech: {len(audio) / rate:.1f} s, with a peak of {abs(audio).max():.3f} of full scale")


if __name__ == "__main__":
    main()
