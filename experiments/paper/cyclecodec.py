"""CycleCodec at the paper's size, on LibriTTS.

    unistream prepare LibriTTS/train-* --format libritts --no-align --out data/libritts
    unistream train experiments/paper/cyclecodec.py --data data/libritts --workdir runs/cyclecodec

For one, two or four GPUs. It has not run at this size. The paper reports 11.2% WER for resynthesis,
and for conversion 11.7% with a Resemblyzer similarity of 0.756.
unistream_jax/cyclecodec/paper.py has the hyperparameters.
"""

import unistream_jax as us
from unistream_jax import cyclecodec


def experiment() -> us.Experiment:
    return cyclecodec.paper_codec()
