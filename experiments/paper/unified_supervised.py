"""Stage 2 with no teacher.

    unistream train experiments/paper/unified_supervised.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 4.35% WER on Seed-TTS-eval.
"""

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.unistream.paper import stage_two


def experiment() -> Experiment:
    return stage_two("supervised")
