"""Uni-Stream from scratch on LibriSpeech's train-clean-5: five hours with an open vocabulary.

    unistream train experiments/librispeech.py --data data/libri --workdir runs/libri

Five hours train the speech tokenizer well, and are far too few for the two tasks.
docs/labelling.md makes data/libri, and docs/results.md has the figures.
"""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    speakers = replace(us.RECORDING_CONDITIONS, warp=0.1, reorder=0.0, pause=0.01)
    tokenizer = unistream.TokenizerStage(
        model=us.SpectralConfig(vae_width=192, latent_noise=0.15, fine_blocks=3, phase_rounds=32),
        text_tokens=512,
        training=us.muon(2000),
        vae_rows=16,
        vae_augmentation=us.Augmentation(delay=True, warp=0.08, gain_db=6, colour_db=2),
        semantic_augmentation=speakers,
    )
    stages = unistream.tiny_unistream(
        speakers, views=3, tts_steps=300, asr_steps=300, unified_steps=500, rows=2, row_length=448
    )
    return us.Experiment((tokenizer, *stages))
