"""The small FlashTTS with five MTP heads. `eval tts --heads N` then scores any number up to 5.

    unistream train experiments/ablations/flashtts_five_heads.py --workdir runs/flashtts

It shares the work folder of experiments/flashtts_small.py, and trains only the new heads.
Its other settings are in unistream_jax/flashtts/recipes.py, and the paper's in paper.py beside it.
"""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import flashtts


def experiment() -> us.Experiment:
    small = flashtts.small_flashtts()
    heads = replace(small["heads"], name="five_heads", heads=5)
    export = replace(small["export"], name="export_five_heads", model=heads.name)
    return replace(small, stages=(*small.stages, heads, export))
