"""CycleCodec at the paper's size, on LibriTTS.

    unistream prepare LibriTTS/train-* --format libritts --no-align --out data/libritts
    unistream train experiments/paper/cyclecodec.py --data data/libritts --workdir runs/cyclecodec

For one, two or four GPUs. It has not run at this size. The paper reports 11.2% WER for resynthesis,
and for conversion 11.7% with a Resemblyzer similarity of 0.756.
"""

from unistream_jax.cyclecodec.recipes import paper_codec
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return paper_codec()
