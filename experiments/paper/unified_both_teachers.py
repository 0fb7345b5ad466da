"""Stage 2 with the TTS and ASR teachers.

    unistream train experiments/paper/unified_both_teachers.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 3.40% WER on Seed-TTS-eval.
"""

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.unistream.paper import stage_two


def experiment() -> Experiment:
    return stage_two("both_teachers")
