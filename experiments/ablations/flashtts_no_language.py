"""The toy FlashTTS without its language track, so that it must guess how to hum a text.

    unistream train experiments/ablations/flashtts_no_language.py --workdir runs/toy

It shares the work folder of experiments/flashtts_toy.py.
"""

from dataclasses import replace

from unistream_jax.flashtts.recipes import toy_flashtts
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    toy = toy_flashtts()
    model = replace(toy["language_model"], name="no_language", language_track=False)
    export = replace(toy["export"], name="export_no_language", model=model.name)
    return replace(toy, stages=(*toy.stages, model, export))
