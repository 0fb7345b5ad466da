"""Stage 3, which the paper lacks: the unified model's head distilled into a two-step student.

    unistream train experiments/paper/unified_student.py --data DATA --workdir runs/paper

It follows unified_tts_teacher.py in the same work folder. It has not run at this size.
"""

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.unistream.paper import stage_three


def experiment() -> Experiment:
    return stage_three()
