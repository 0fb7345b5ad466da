"""Streaming ASR on a pretrained text model: SmolLM2-135M with LoRA, on AN4.

    unistream prepare AN4 --format an4 --validation-share 0.06 --out data/an4
    unistream train experiments/text_backbone.py --data data/an4 --workdir runs/text_backbone

On one CPU core it trains in 31 minutes, to 14.9% WER on the held-out speakers.
`text_model.source=Qwen/Qwen2.5-0.5B` names another Qwen2 or Llama model.
"""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import unistream


def experiment() -> us.Experiment:
    speakers = replace(
        us.RECORDING_CONDITIONS,
        tempo=0.25,
        warp=0.12,
        colour_db=4,
        masks=2,
        low_pass=0.1,
        reorder=0.7,
    )
    return us.Experiment(
        (
            unistream.TokenizerStage(
                model=us.SpectralConfig(vae_width=128, decoder_blocks=2, fine_blocks=3),
                training=us.muon(3000),
                semantic_rows=24,
                semantic_augmentation=speakers,
            ),
            unistream.LatentsStage(
                name="asr_latents", normalize_loudness=False, views=4, augmentation=speakers
            ),
            us.ImportStage(name="text_model", source="HuggingFaceTB/SmolLM2-135M-Instruct"),
            unistream.UniStreamStage(
                name="asr",
                start="tokenizer",
                backbone="text_model",
                lora=us.Lora(rank=16),
                asr=unistream.AsrTask(
                    sources=(unistream.Source("asr_latents"),),
                    rows=3,
                    row_length=128,
                    layout=unistream.AsrLayout(window=128),
                ),
                training=us.Training(
                    400,
                    learning_rate=1.5e-3,
                    warmup_share=0.05,
                    remat="matmuls",
                    validate_every=100,
                ),
            ),
            unistream.ExportStage(model="asr"),
        )
    )
