"""CycleCodec without the cycle stage.

    unistream train experiments/paper/cyclecodec_no_cycle.py \\
        --data data/libritts --workdir runs/cyclecodec

It has not run at this size. For conversion, the paper reports 14.5% WER.
unistream_jax/cyclecodec/paper.py has the hyperparameters.
"""

import unistream_jax as us
from unistream_jax import cyclecodec


def experiment() -> us.Experiment:
    return cyclecodec.paper_codec("no_cycle")
