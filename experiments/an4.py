"""Uni-Stream on AN4: 38 minutes of real speech from 67 speakers, with 7 more held out.

unistream prepare AN4 --format an4 --validation-share 0.06 --out data/an4
unistream train experiments/an4.py --data data/an4 --workdir runs/an4
unistream eval asr --model runs/an4/export/unistream --data data/an4

On one CPU core it trains in 31 minutes, to 8.6% WER on the held-out speakers. Its rows hold about
8 s of speech. For longer utterances, `train` stops and gives the overrides to add.
"""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    # New speakers differ from the known ones far more than new rooms do.
    speakers = replace(
        us.RECORDING_CONDITIONS,
        tempo=0.25,
        warp=0.12,
        colour_db=4,
        masks=2,
        low_pass=0.1,
        reorder=0.7,
    )
    tokenizer = unistream.TokenizerStage(
        model=us.SpectralConfig(vae_width=128, decoder_blocks=2, fine_blocks=3),
        training=us.muon(3000),
        semantic_rows=24,
        semantic_augmentation=speakers,
    )
    stages = unistream.tiny_unistream(
        speakers, views=30, tts_steps=400, asr_steps=400, unified_steps=1800
    )
    return us.Experiment((tokenizer, *stages))
