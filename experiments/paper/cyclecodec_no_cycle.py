"""CycleCodec without the cycle stage.

    unistream train experiments/paper/cyclecodec_no_cycle.py \\
        --data data/libritts --workdir runs/cyclecodec

It has not run at this size. For conversion, the paper reports 14.5% WER.
"""

from unistream_jax.cyclecodec.recipes import paper_codec
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return paper_codec("no_cycle")
