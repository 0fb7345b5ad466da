"""Times `prepare` and `label` on a corpus of short utterances, and on one ten times as large.

    python experiments/benchmarks/tenfold.py --utterances 10000

Each utterance is a file of its own, with a second of noise and three timed words.
"""

import argparse
import json
import shlex
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from commands import run

WORDS = [{"word": word, "start": n / 4, "end": n / 4 + 0.2} for n, word in enumerate("abc")]
COMMANDS = {
    "prepare": "prepare {0}/m.jsonl --format jsonl --out {0}/data",
    "label": "label {0}/data --times stored --out {0}/labelled",
}


def make_corpus(folder: Path, utterances: int) -> None:
    folder.mkdir()
    with (folder / "m.jsonl").open("w") as manifest:
        for n in range(utterances):
            # Each differs, since copies of held-out audio are left out of the training split.
            noise = np.random.default_rng(n).normal(0, 0.001, 16_000)
            with (folder / f"{n}.wav").open("wb") as file:
                soundfile.write(file, noise, 16_000)
            line = {"audio": f"{n}.wav", "text": "a b c", "speaker": n // 20, "words": WORDS}
            print(json.dumps(line), file=manifest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--utterances", type=int, default=10_000, help="in the smaller corpus")
    smaller = parser.parse_args().utterances
    for count in (smaller, 10 * smaller):
        with tempfile.TemporaryDirectory() as scratch:
            make_corpus(folder := Path(scratch, "corpus"), count)
            for name, command in COMMANDS.items():
                seconds, memory = run(command.format(shlex.quote(str(folder))), folder)
                print(f"{name}, {count} utterances: {seconds:.1f} s, {memory:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
