"""Stage 2 with the TTS teacher: the paper's final model.

    unistream train experiments/paper/unified_tts_teacher.py --data DATA --workdir runs/paper

For eight GPUs; docs/vibevoice.md describes DATA and other hardware. It has run at this size only
for a few steps on a CPU, in experiments/checks/paper_size.py.
The paper reports 3.20% WER on Seed-TTS-eval and 3.63% on LibriSpeech test-clean.
The hyperparameters are in unistream_jax/unistream/paper.py.
"""

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    return unistream.paper.stage_two("tts_teacher")
