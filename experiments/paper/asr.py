"""Stage 1: VibeVoice-ASR-Streaming adapted to 4 frames a step and 3 of lookahead.

    unistream train experiments/paper/asr.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has not run at this size.
The paper reports 3.56% / 10.56% WER on LibriSpeech test-clean / test-other.
"""

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.unistream.paper import stage_one


def experiment() -> Experiment:
    return stage_one("asr")
