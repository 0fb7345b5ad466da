"""FlashTTS on the quickstart's corpus: every stage but the vocoder, on a laptop.

    unistream train experiments/flashtts_small.py --workdir runs/flashtts

It needs the `quickstart` extra. docs/results.md has the time and the scores.
"""

from unistream_jax.flashtts.recipes import small_flashtts
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return small_flashtts()
