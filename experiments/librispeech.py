"""Uni-Stream from nothing on LibriSpeech's train-clean-5: five hours with an open vocabulary.

    unistream train experiments/librispeech.py --data data/libri --workdir runs/libri

Five hours train the speech tokenizer well, and are far too few for the two tasks.
docs/labelling.md makes data/libri, and docs/results.md has the figures.
"""

from dataclasses import replace

from unistream_jax.data.augment import RECORDING_CONDITIONS, Augmentation
from unistream_jax.recipes.experiment import Experiment
from unistream_jax.speech.spectral import SpectralConfig
from unistream_jax.train.config import muon
from unistream_jax.unistream.recipes import tiny_unistream
from unistream_jax.unistream.tokenizer_stages import TokenizerStage


def experiment() -> Experiment:
    speakers = replace(RECORDING_CONDITIONS, warp=0.1, reorder=0.0, pause=0.01)
    tokenizer = TokenizerStage(
        model=SpectralConfig(vae_width=192, latent_noise=0.15, fine_blocks=3, phase_rounds=32),
        text_tokens=512,
        training=muon(2000),
        vae_rows=16,
        vae_augmentation=Augmentation(delay=True, warp=0.08, gain_db=6, colour_db=2),
        semantic_augmentation=speakers,
    )
    stages = tiny_unistream(
        speakers, views=3, tts_steps=300, asr_steps=300, unified_steps=500, rows=2, row_length=448
    )
    return Experiment((tokenizer, *stages))
