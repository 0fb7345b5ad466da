"""The small FlashTTS with a teacher and a student that predict the velocity, not the mel frames.

    unistream train experiments/ablations/flashtts_velocity.py --workdir runs/flashtts

It shares the work folder of experiments/flashtts_small.py. `eval tts --steps N` scores either
model with one, two or three evaluations.
"""

from dataclasses import replace

from unistream_jax.flashtts.recipes import small_flashtts
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    small = small_flashtts()
    network = replace(small["teacher"].model, prediction="velocity")
    teacher = replace(small["teacher"], name="velocity_teacher", model=network)
    student = replace(small["student"], name="velocity_student", teacher=teacher.name)
    export = replace(small["export"], name="export_velocity", parts=(student.name,))
    return replace(small, stages=(*small.stages, teacher, student, export))
