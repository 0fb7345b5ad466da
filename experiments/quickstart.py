"""The quickstart's stages, without its closing report. `docs/results.md` has the figures.

unistream train experiments/quickstart.py --workdir runs/quickstart
"""

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.unistream.recipes import quickstart


def experiment() -> Experiment:
    return quickstart()
