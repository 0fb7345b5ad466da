"""The small CycleCodec without the cycle stage, and with 1,024 codes.

    unistream train experiments/ablations/cyclecodec_large_codebook.py \\
        --data data/voices --workdir runs/codec

It shares the work folder of experiments/cyclecodec_small.py, and takes as many steps.
"""

import unistream_jax as us
from unistream_jax import cyclecodec


def experiment() -> us.Experiment:
    return cyclecodec.small_codec("large_codebook")
