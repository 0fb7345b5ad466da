"""The small FlashTTS with five draft heads. `eval tts --heads N` then scores any number up to 5.

    unistream train experiments/ablations/flashtts_five_heads.py --workdir runs/flashtts

It shares the work folder of experiments/flashtts_small.py, and trains only the new heads.
"""

from dataclasses import replace

from unistream_jax.flashtts.recipes import small_flashtts
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    small = small_flashtts()
    heads = replace(small["heads"], name="five_heads", heads=5)
    export = replace(small["export"], name="export_five_heads", model=heads.name)
    return replace(small, stages=(*small.stages, heads, export))
