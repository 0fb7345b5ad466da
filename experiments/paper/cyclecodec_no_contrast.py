"""CycleCodec without the cycle stage or speaker contrast, and with 1,024 codes.

    unistream train experiments/paper/cyclecodec_no_contrast.py \\
        --data data/libritts --workdir runs/cyclecodec

It has not run at this size. For conversion, the paper reports a WavLM similarity of 0.764.
"""

from unistream_jax.cyclecodec.recipes import paper_codec
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return paper_codec("no_contrast")
