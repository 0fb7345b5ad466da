"""The quickstart, and then stage 3: its guided head distilled into a two-step mean-flow student.

    unistream train experiments/quickstart_student.py --workdir runs/quickstart

After `make quickstart` it trains only the student. docs/results.md has its scores.
"""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    student = unistream.StudentStage(
        sources=(unistream.Source("tts_latents"),),
        rows=4,
        row_length=128,
        draws=3,
        training=us.muon(600, 2e-3),
    )
    export = unistream.ExportStage(name="export_student", model="student")
    quickstart = unistream.quickstart()
    return replace(quickstart, stages=(*quickstart.stages, student, export))
