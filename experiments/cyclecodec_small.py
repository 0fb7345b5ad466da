"""CycleCodec on log-mel frames: both stages on a laptop, from six hours of speech.

    unistream prepare LibriSpeech/train-clean-5 speakers251 --format named \
        --validation-share 0.11 --out data/voices
    unistream train experiments/cyclecodec_small.py --data data/voices --workdir runs/codec

`speakers251` is one utterance from each speaker of train-clean-100. docs/results.md has the time
and the scores.
"""

import unistream_jax as us
from unistream_jax import cyclecodec


def experiment() -> us.Experiment:
    return cyclecodec.small_codec()
