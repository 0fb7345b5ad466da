"""The quickstart's stages, without its closing report. `docs/results.md` has the figures.

    unistream train experiments/quickstart.py --workdir runs/quickstart

Its hyperparameters are in unistream_jax/unistream/recipes.py.
"""

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    return unistream.quickstart()
