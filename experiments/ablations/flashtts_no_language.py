"""The toy FlashTTS without its language track, so that it must guess how to hum a text.

    unistream train experiments/ablations/flashtts_no_language.py --workdir runs/toy

It shares the work folder of experiments/flashtts_toy.py.
Its other settings are in unistream_jax/flashtts/recipes.py, and the paper's in paper.py beside it.
"""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import flashtts


def experiment() -> us.Experiment:
    toy = flashtts.toy_flashtts()
    model = replace(toy["language_model"], name="no_language", language_track=False)
    export = replace(toy["export"], name="export_no_language", model=model.name)
    return replace(toy, stages=(*toy.stages, model, export))
