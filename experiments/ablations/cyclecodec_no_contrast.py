"""The small CycleCodec without the cycle stage or speaker contrast, and with 1,024 codes.

    unistream train experiments/ablations/cyclecodec_no_contrast.py \\
        --data data/voices --workdir runs/codec

It shares the work folder of experiments/cyclecodec_small.py, and takes as many steps.
"""

from unistream_jax.cyclecodec.recipes import small_codec
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return small_codec("no_contrast")
