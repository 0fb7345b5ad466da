"""Scores what experiments/findings/train.py trained, and prints the paper's comparisons.

    python experiments/findings/score.py runs/quickstart

Intervals cover both the test utterances and the three seeds. The same command again resumes.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from unistream_jax import unistream
from unistream_jax.data.shards import DataSet
from unistream_jax.evaluation.asr import evaluate_asr
from unistream_jax.evaluation.metrics import estimates
from unistream_jax.evaluation.models import EvaluationModels
from unistream_jax.evaluation.tts import evaluate_tts
from unistream_jax.evaluation.tts_cases import cases_of_split

VARIANTS = "supervised", "tts_teacher", "both_teachers"
SYSTEMS = "asr", "tts", "fixed_ratio", *(f"early_{name}" for name in VARIANTS), *VARIANTS
DIFFERENCES = [
    ("fixed_ratio", "tts"),
    ("early_tts_teacher", "early_supervised"),
    ("early_both_teachers", "early_tts_teacher"),
    ("tts_teacher", "supervised"),
    ("both_teachers", "tts_teacher"),
    ("tts_teacher", "asr"),
    ("tts_teacher", "tts"),
]
COLUMNS = ("asr", "wer"), ("tts", "cer"), ("tts", "similarity")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workdir", type=Path, help="the work folder of train.py")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="those to score")
    options = parser.parse_args()
    data = DataSet(options.workdir / "corpus/data")
    cases = [
        replace(x, recording=None, distractor=None) for x in cases_of_split(data["test-sentences"])
    ]
    models = EvaluationModels("facebook/wav2vec2-base-960h", "resemblyzer", "none")
    results: dict[tuple[str, str], list[Any]] = {}
    for system, seed in ((system, seed) for system in SYSTEMS for seed in options.seeds):
        stage = options.workdir / f"{system}_{seed}"
        model = unistream.load(stage / "model")
        if model.config.asr:
            asr = evaluate_asr(model, data["test-words"], folder=stage / "eval-asr")
            results.setdefault((system, "asr"), []).append(asr)
        if model.config.tts:
            tts = evaluate_tts(model, cases, models, "plain", folder=stage / "eval-tts")
            results.setdefault((system, "tts"), []).append(tts)

    def row(*systems: str) -> str:
        cells = []
        for task, name in COLUMNS:
            sides = [results.get((system, task)) for system in systems]
            cells.append(str(estimates(*sides)[name]) if all(sides) else "")
        return f"| {' minus '.join(systems)} | {' | '.join(cells)} |"

    print("| | ASR WER, % | TTS CER, % | Cosine similarity | Run-on utterances |")
    print("|---|---|---|---|---|")
    for system in SYSTEMS:
        print(row(system), sum(x["run_on"] for x in results.get((system, "tts"), [])), "|")
    print(*(f"{row(*pair)} |" for pair in DIFFERENCES), sep="\n")


if __name__ == "__main__":
    main()
