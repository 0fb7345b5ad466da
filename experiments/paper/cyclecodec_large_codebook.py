"""CycleCodec without the cycle stage, and with 1,024 codes.

    unistream train experiments/paper/cyclecodec_large_codebook.py \\
        --data data/libritts --workdir runs/cyclecodec

It has not run at this size. For conversion, the paper reports a WavLM similarity of 0.782.
unistream_jax/cyclecodec/paper.py has the hyperparameters.
"""

import unistream_jax as us
from unistream_jax import cyclecodec


def experiment() -> us.Experiment:
    return cyclecodec.paper_codec("large_codebook")
