"""Stage 2 with the TTS and ASR teachers.

    unistream train experiments/paper/unified_both_teachers.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 3.40% WER on Seed-TTS-eval.
The hyperparameters are in unistream_jax/unistream/paper.py.
"""

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    return unistream.paper.stage_two("both_teachers")
