"""FlashTTS on the quickstart's corpus: every stage but the vocoder, on a laptop.

    unistream train experiments/flashtts_small.py --workdir runs/flashtts

It needs the `quickstart` extra. docs/results.md has the time and the scores.
The settings are in unistream_jax/flashtts/recipes.py.
"""

import unistream_jax as us
from unistream_jax import flashtts


def experiment() -> us.Experiment:
    return flashtts.small_flashtts()
