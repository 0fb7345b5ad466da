"""The toy FlashTTS, trained until it generalizes to held-out texts."""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import flashtts

CHANGES = {
    "tokenizer": {"training": us.muon(300)},
    # Without new word orders, the language model memorizes its 320 texts.
    "tokens": {"views": 8, "augmentation": us.Augmentation(delay=True, reorder=0.7)},
    "language_model": {"training": us.muon(800, 1e-2)},
    "teacher": {"training": us.muon(300)},
}


def experiment():
    stages = flashtts.toy_flashtts().stages
    return us.Experiment(tuple(replace(x, **CHANGES.get(x.name, {})) for x in stages))
