"""CycleCodec on log-mel frames: both stages on a laptop, from six hours of speech.

    unistream prepare LibriSpeech/train-clean-5 speakers251 --format named \
        --validation-share 0.11 --out data/voices
    unistream train experiments/cyclecodec_small.py --data data/voices --workdir runs/codec

`speakers251` is one utterance from each speaker of train-clean-100. docs/results.md has the time
and the scores.
"""

from unistream_jax.cyclecodec.recipes import small_codec
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return small_codec()
