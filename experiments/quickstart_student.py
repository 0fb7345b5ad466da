"""The quickstart, and then stage 3: its guided head distilled into a two-step mean-flow student.

    unistream train experiments/quickstart_student.py --workdir runs/quickstart

After `make quickstart` it trains only the student. docs/results.md has its scores.
"""

from dataclasses import replace

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.recipes.export_stage import ExportStage
from unistream_jax.train.config import muon
from unistream_jax.unistream.batches import Source
from unistream_jax.unistream.recipes import quickstart
from unistream_jax.unistream.stages import StudentStage


def experiment() -> Experiment:
    student = StudentStage(
        sources=(Source("tts_latents"),), rows=4, row_length=128, draws=3, training=muon(600, 2e-3)
    )
    export = ExportStage(name="export_student", model="student")
    return replace(quickstart(), stages=(*quickstart().stages, student, export))
