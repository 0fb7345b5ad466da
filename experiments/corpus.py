"""`prepare` and `label` as a job, so that many hosts can share a large corpus.

    python launch/run.py experiments/corpus.py --workdir runs/corpus --hosts 2 \
        prepare.format=librispeech prepare.sources='["LibriSpeech/train-clean-5"]'

`corpus.settings` takes the options of `unistream label`. The result is runs/corpus/corpus/data.
"""

import unistream_jax as us


def experiment() -> us.Experiment:
    return us.Experiment((us.PrepareStage(), us.LabelStage()))
