"""Stage 1: VibeVoice adapted to blocks of 5 tokens and 6 frames.

    unistream train experiments/paper/tts_fixed_ratio.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 7.67% WER on Seed-TTS-eval.
The hyperparameters are in unistream_jax/unistream/paper.py.
"""

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    return unistream.paper.stage_one("fixed_ratio")
