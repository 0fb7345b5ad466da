"""Stage 3, which the paper lacks: the unified model's head distilled into a two-step student.

    unistream train experiments/paper/unified_student.py --data DATA --workdir runs/paper

It follows unified_tts_teacher.py in the same work folder. It has not run at this size.
The hyperparameters are in unistream_jax/unistream/paper.py.
"""

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    return unistream.paper.stage_three()
