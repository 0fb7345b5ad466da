"""Stage 1: VibeVoice adapted to blocks of 5 tokens and 6 frames.

    unistream train experiments/paper/tts_fixed_ratio.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 7.67% WER on Seed-TTS-eval.
"""

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.unistream.paper import stage_one


def experiment() -> Experiment:
    return stage_one("fixed_ratio")
