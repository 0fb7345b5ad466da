"""Every Uni-Stream stage at toy size, on hummed words. It downloads nothing.

    unistream train experiments/smoke.py --workdir runs/smoke

It takes about two minutes on two CPU cores, mostly to compile, and learns both tasks. It is too
small to follow its voice prompt reliably.
"""

import unistream_jax as us
from unistream_jax import unistream


def training(steps: int) -> us.Training:
    return us.Training(steps, learning_rate=6e-3, warmup_share=0.05, checkpoint_every=100)


def experiment() -> us.Experiment:
    varied = us.Augmentation(
        delay=True, gain_db=15, noise=0.6, reorder=1.0, pause=0.05, speechless=0.15
    )
    tokenizer = us.SpectralConfig(
        encoder_blocks=0,
        decoder_blocks=0,
        fine_width=32,
        fine_blocks=0,
        coarse_width=64,
        coarse_blocks=1,
        phase_rounds=8,
    )
    stages = unistream.two_stages(
        unistream.PRESETS["toy"],
        unistream.AsrTask(
            sources=(unistream.Source("asr_latents"),),
            rows=8,
            row_length=64,
            layout=unistream.AsrLayout(window=20),
        ),
        unistream.TtsTask(
            sources=(unistream.Source("tts_latents"),),
            rows=8,
            row_length=64,
            layout=unistream.TimeAlignedLayout(voice_frames=4, window=20),
        ),
        tts_training=training(600),
        asr_training=training(300),
        unified_training=training(400),
        variant="both_teachers",
        diffusion=unistream.DiffusionTraining(
            draws=1, skew=2.0, feedback_noise=0.8, name_words=True
        ),
        sampling=unistream.Sampling(
            steps=2, text_guidance=1.5, voice_guidance=2.5, temperature=0.0
        ),
    )
    return us.Experiment(
        (
            us.HumCorpusStage(utterances=200),
            unistream.TokenizerStage(
                model=tokenizer,
                training=training(100),
                semantic_rows=8,
                semantic_augmentation=varied,
            ),
            unistream.LatentsStage(
                name="tts_latents",
                normalize_loudness=True,
                views=4,
                augmentation=us.Augmentation(delay=True, reorder=1.0),
            ),
            unistream.LatentsStage(
                name="asr_latents", normalize_loudness=False, views=8, augmentation=varied
            ),
            *stages,
        ),
        parallelism=us.Parallelism(cpu_devices=2),  # So that one host and two give the same result.
    )
