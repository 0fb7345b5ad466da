"""Stage 2 with no teacher.

    unistream train experiments/paper/unified_supervised.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 4.35% WER on Seed-TTS-eval.
The hyperparameters are in unistream_jax/unistream/paper.py.
"""

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    return unistream.paper.stage_two("supervised")
