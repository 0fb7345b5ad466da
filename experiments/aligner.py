"""The project's own CTC aligner, trained on the corpus that it is to align, in any language.

    unistream prepare LibriSpeech/train-clean-5 --format librispeech --no-align --out data/raw
    unistream train experiments/aligner.py --data data/raw --workdir runs/aligner
    unistream label data/raw --times runs/aligner/aligner/model --out data/libri

docs/results.md has its time and its error.
"""

import unistream_jax as us


def experiment() -> us.Experiment:
    return us.Experiment((us.AlignerStage(rows=6, training=us.muon(1200)),))
