"""`prepare` and `label` as a job, so that many hosts can share a large corpus.

    python launch/run.py experiments/corpus.py --workdir runs/corpus --hosts 2 \
        prepare.format=librispeech prepare.sources='["LibriSpeech/train-clean-5"]'

`corpus.settings` takes the options of `unistream label`. The result is runs/corpus/corpus/data.
"""

from unistream_jax.recipes.corpus_stages import LabelStage, PrepareStage
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return Experiment((PrepareStage(), LabelStage()))
