"""Every FlashTTS stage but the vocoder at toy size, on two hummed languages. It downloads nothing.

    unistream train experiments/flashtts_toy.py --workdir runs/toy
    unistream eval tts --model runs/toy/export/flashtts --data runs/toy/corpus/data --judge hums

The languages "up" and "down" hum the same text differently.
"""

from unistream_jax.flashtts.recipes import toy_flashtts
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return toy_flashtts()
