"""Stage 1: VibeVoice adapted to 2 words a block and 2 of lookahead.

    unistream train experiments/paper/tts_time_aligned.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 3.54% WER on Seed-TTS-eval.
"""

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.unistream.paper import stage_one


def experiment() -> Experiment:
    return stage_one("tts")
