"""TODO"""

from unistream_jax.recipes.experiment import Experiment
from unistream_jax.recipes.flashtts.small import small_flashtts


def experiment() -> Experiment:
    return small_flashtts()
