"""Stage 1: VibeVoice-ASR-Streaming adapted to 4 frames a step and 3 of lookahead.

    unistream train experiments/paper/asr.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 3.56% / 10.56% WER on LibriSpeech test-clean / test-other.
The hyperparameters are in unistream_jax/unistream/paper.py.
"""

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    return unistream.paper.stage_one("asr")
