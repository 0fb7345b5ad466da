"""Times every command and Python entry point: cold and warm, on a small and a large input.

    python experiments/benchmarks/commands.py runs/quickstart \
        --flashtts runs/flashtts/export/flashtts --codec runs/codec/export/cyclecodec

Cold is with an empty compilation cache. The small input is ten seconds or 25 words, and the large
one ten minutes or 1,500 words; data sets have 10 and 600 utterances.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from unistream_jax.audio.files import write_audio
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.data.shards import DataSet

_OWN_ASR = "--judge self --speakers none --quality none"
_NO_EVALUATION_MODEL = "--judge none --speakers none"
_PYTHON = (
    "-c 'import sys, soundfile, unistream_jax as us; m, x = us.load(sys.argv[1]), sys.argv[2]; {}'"
)
# A child's peak memory starts at its parent's, so a small process stands between them.
_MEASURE = (
    "import os, sys; _, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], "
    "os.environ), 0); print(usage.ru_maxrss); sys.exit(status != 0)"
)
COMMANDS = {
    "--help": "--help",
    "prepare": "prepare {inputs}/m.jsonl --format jsonl --validation-share 0 --out {out}",
    "label": "label {inputs}/data --times stored --out {out}",
    "transcribe": "transcribe --model {unistream} {inputs}/a.wav",
    "transcribe, a file an utterance": "transcribe --model {unistream} {files}",
    "speak": "speak --model {unistream} --text {text} --out {out}.wav",
    "speak, FlashTTS": "speak --model {flashtts} --text {text} --out {out}.wav",
    "encode": "encode --model {codec} {inputs}/a.wav --out {inputs}/a.codes",
    "decode": "decode --model {codec} {inputs}/a.codes --out {out}.wav",
    "convert": "convert --model {codec} --voice {inputs}/0.wav {inputs}/a.wav --out {out}.wav",
    "eval asr, with its report": "eval asr --model {unistream} --data {inputs}/data --out {out}",
    "eval tts": "eval tts --model {unistream} --data {inputs}/data " + _OWN_ASR,
    "eval codec": "eval codec --model {codec} --data {inputs}/data --scores stoi "
    + _NO_EVALUATION_MODEL,
    "eval conversion": "eval conversion --model {codec} --data {inputs}/data "
    + _NO_EVALUATION_MODEL,
    "eval compare": "eval compare --candidate {inputs}/scores --baseline {inputs}/scores",
    "eval probe": "eval probe --model {unistream} --data {inputs}/data --limit 600",
    "model.transcribe": _PYTHON.format("m.transcribe(*soundfile.read(x))")
    + " {unistream} {inputs}/a.wav",
    "model.synthesize": _PYTHON.format("m.synthesize(x)") + " {unistream} {text}",
    "codec.convert": _PYTHON.format("m.convert(x, x)") + " {codec} {inputs}/a.wav",
    "plan": "plan experiments/paper/unified_tts_teacher.py --hardware h100x8",
}


def make_inputs(folder: Path, data: DataSet, model: str, utterances: int) -> dict[str, str]:
    split, lines = data["train"], []
    for n, label in enumerate(split.labels[:utterances]):
        write_audio(folder / f"{n}.wav", split.audio(n))
        words = [{"word": w.text, "start": w.start, "end": w.end} for w in label.words]
        lines.append(
            {"audio": f"{n}.wav", "text": label.text, "speaker": label.speaker, "words": words}
        )
    (folder / "m.jsonl").write_text("\n".join(map(json.dumps, lines)))
    joined = np.concatenate([split.audio(n) for n in range(utterances)])
    write_audio(folder / "a.wav", joined[: utterances * SAMPLE_RATE])
    text = " ".join(" ".join(line["text"] for line in lines).split()[: 5 * utterances // 2])
    files = shlex.join(str(folder / line["audio"]) for line in lines)
    places = {"inputs": shlex.quote(str(folder)), "text": shlex.quote(text), "files": files}
    run(COMMANDS["prepare"].format(**places, out=shlex.quote(f"{folder}/data")), folder)
    scoring = COMMANDS["eval asr, with its report"]
    run(scoring.format(**places, unistream=model, out=shlex.quote(f"{folder}/scores")), folder)
    return places


def run(command: str, cache: Path) -> tuple[float, float]:
    """Returns the seconds taken, and the peak memory in GB."""
    words = shlex.split(command)
    program = [sys.executable] if words[0] == "-c" else [sys.executable, "-m", "unistream_jax"]
    environment, started = os.environ | {"XDG_CACHE_HOME": str(cache)}, time.perf_counter()
    measured = [sys.executable, "-S", "-c", _MEASURE, *program, *words]
    done = subprocess.run(measured, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return time.perf_counter() - started, int(done.stdout.split()[-1]) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("quickstart", type=Path, help="the quickstart's work folder")
    parser.add_argument("--flashtts", required=True, help="a FlashTTS model folder")
    parser.add_argument("--codec", required=True, help="a CycleCodec model folder")
    parser.add_argument(
        "--only", nargs="+", choices=COMMANDS, default=COMMANDS, help="rows to time"
    )
    options = parser.parse_args()
    models = {
        "unistream": options.quickstart / "export/unistream",
        "flashtts": options.flashtts,
        "codec": options.codec,
    }
    models = {name: shlex.quote(str(path)) for name, path in models.items()}
    data = DataSet(options.quickstart / "corpus/data")
    columns = "Small, cold (s) | Small, warm (s) | Large, warm (s)"
    print(f"| Command | {columns} | Small, peak (GB) | Large, peak (GB) |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (
            make_inputs(Path(scratch, str(n)), data, models["unistream"], n) for n in (10, 600)
        )
        for name in options.only:
            work, found = Path(scratch, "work"), []
            for number, inputs in enumerate([small, small, large]):
                command = COMMANDS[name].format(
                    **models, **inputs, out=shlex.quote(f"{work}/{number}")
                )
                found.append(run(command, work))
            cells = [f"{seconds:.1f}" for seconds, _ in found]
            cells += [f"{peak:.2f}" for _, peak in found[1:]]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            shutil.rmtree(work, ignore_errors=True)


if __name__ == "__main__":
    main()
