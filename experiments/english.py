"""One Uni-Stream model for English ASR and TTS with an open vocabulary, on two CPU cores.

    unistream prepare LibriSpeech/train-clean-5 --format librispeech --validation-share 0.07 \
        --out data/libri
    unistream train experiments/english.py --data data/libri --workdir runs/english

A frozen wav2vec2 gives ASR its semantic features. TTS reads characters, and learns from Piper's two
voices, which need the 'quickstart' extra.
"""

from dataclasses import replace

import unistream_jax as us
from unistream_jax import unistream


def latents() -> tuple[us.Stage, ...]:
    """Returns the stages that make the data, the tokenizers and the latents."""
    rooms = replace(us.RECORDING_CONDITIONS, warp=0.1, reorder=0.0, pause=0.0)
    return (
        us.PiperReadingStage(),
        unistream.TokenizerStage(
            model=us.SpectralConfig(vae_width=192, latent_noise=0.15, phase_rounds=32),
            text_tokens=512,
            training=us.muon(2000),
            vae_rows=16,
            vae_augmentation=us.Augmentation(delay=True, warp=0.08, gain_db=6, colour_db=2),
            semantic_rows=8,
            semantic_augmentation=us.Augmentation(delay=True, tempo=0.06, warp=0.04, colour_db=1),
        ),
        unistream.SemanticEncoderStage(text_tokens=256),
        unistream.LatentsStage(
            name="asr_latents",
            tokenizer="encoder",
            normalize_loudness=False,
            views=8,
            augmentation=replace(rooms, jitter_seconds=0.05),
        ),
        unistream.LatentsStage(
            name="tts_latents",
            data_stage="reading",
            normalize_loudness=True,
            views=8,
            augmentation=us.Augmentation(tempo=0.08, snap_words=True),
        ),
    )


def training(steps: int, learning_rate: float) -> us.Training:
    """At this width, bfloat16 halves the time of a layer on a CPU with AMX."""
    return replace(us.muon(steps, learning_rate), precision="bfloat16")


def experiment() -> us.Experiment:
    backbone = us.TransformerConfig(
        4, 256, heads=4, kv_heads=2, hidden=640, rope_base=100.0, unroll=True
    )
    head = unistream.HeadConfig(256, hidden=512, layers=2, prediction="clean")
    asr = unistream.AsrTask(
        sources=(unistream.Source("asr_latents"),),
        rows=1,
        row_length=1280,
        layout=unistream.AsrLayout(frames=3, lookahead=3, max_block_tokens=48, window=48),
    )
    tts = unistream.TtsTask(
        sources=(unistream.Source("tts_latents"),),
        rows=5,
        row_length=512,
        layout=unistream.TimeAlignedLayout(
            words=1, lookahead=1, voice_frames=12, window=48, pad_blocks=True
        ),
        without_voice=0.05,
    )
    stages = unistream.two_stages(
        unistream.UniStreamConfig(backbone, head),
        asr,
        tts,
        start="encoder",
        tts_training=training(5000, 8e-3),
        asr_training=training(1000, 8e-3),
        unified_training=training(2500, 4e-3),
        diffusion=unistream.DiffusionTraining(
            draws=1, skew=3.0, feedback_noise=0.4, name_words=True
        ),
        sampling=unistream.Sampling(
            steps=4, text_guidance=1.5, voice_guidance=1.5, temperature=0.0
        ),
        tts_loss_weights={"word_ce": 0.3, "stop_ce": 0.5},
    )
    return us.Experiment((*latents(), *stages))
