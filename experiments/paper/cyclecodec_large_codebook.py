"""CycleCodec without the cycle stage, and with 1,024 codes.

    unistream train experiments/paper/cyclecodec_large_codebook.py \\
        --data data/libritts --workdir runs/cyclecodec

It has not run at this size. For conversion, the paper reports a WavLM similarity of 0.782.
"""

from unistream_jax.cyclecodec.recipes import paper_codec
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return paper_codec("large_codebook")
