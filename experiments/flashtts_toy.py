"""Every FlashTTS stage but the vocoder at toy size, on two hummed languages. It downloads nothing.

    unistream train experiments/flashtts_toy.py --workdir runs/toy
    unistream eval tts --model runs/toy/export/flashtts --data runs/toy/corpus/data --judge hums

The languages "up" and "down" hum the same text differently.
The settings are in unistream_jax/flashtts/recipes.py.
"""

import unistream_jax as us
from unistream_jax import flashtts


def experiment() -> us.Experiment:
    return flashtts.toy_flashtts()
