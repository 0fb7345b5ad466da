"""The small FlashTTS with a teacher and a student that predict the velocity, not the mel frames.

    unistream train experiments/ablations/flashtts_velocity.py --workdir runs/flashtts

It shares the work folder of experiments/flashtts_small.py. `eval tts --steps N` scores either
model with one, two or three evaluations.
Its other settings are in unistream_jax/flashtts/recipes.py, and the paper's in paper.py beside it.
"""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import flashtts


def experiment() -> us.Experiment:
    small = flashtts.small_flashtts()
    network = replace(small["teacher"].model, prediction="velocity")
    teacher = replace(small["teacher"], name="velocity_teacher", model=network)
    student = replace(small["student"], name="velocity_student", teacher=teacher.name)
    export = replace(small["export"], name="export_velocity", parts=(student.name,))
    return replace(small, stages=(*small.stages, teacher, student, export))
