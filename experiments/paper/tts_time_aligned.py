"""Stage 1: VibeVoice adapted to 2 words a block and 2 of lookahead.

    unistream train experiments/paper/tts_time_aligned.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 3.54% WER on Seed-TTS-eval.
The hyperparameters are in unistream_jax/unistream/paper.py.
"""

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    return unistream.paper.stage_one("tts")
