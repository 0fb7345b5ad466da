"""Fits a narrow waveform codec or vocoder to one clip, with every kind of discriminator.

    python experiments/checks/fit_one_clip.py codec CLIP --workdir runs/fit_codec
    python experiments/checks/fit_one_clip.py vocoder CLIP --workdir runs/fit_vocoder

It prints the STOI of the clip's first seconds, and fails under 0.8. It needs the `judges` extra.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import unistream_jax as us
from unistream_jax.audio.files import read_audio, write_audio
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.cyclecodec.model import CodecConfig
from unistream_jax.cyclecodec.networks import WaveformNetworks
from unistream_jax.cyclecodec.stages import CodecStage
from unistream_jax.data.speaker_crops import clip_frames
from unistream_jax.data.utterance import Utterance
from unistream_jax.evaluation.signal_scores import stoi
from unistream_jax.layers.aggregator import AggregatorConfig
from unistream_jax.layers.discriminators import WaveformDiscriminators
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.recipes.experiment import Experiment
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.recipes.vocoder_stage import VocoderStage
from unistream_jax.serving.mel_player import MelPlayer
from unistream_jax.speech.vocoder import Vocoder, VocoderConfig
from unistream_jax.train.config import gan_training

NARROW = {"width": 128, "block_taps": (3, 7), "dilations": (1, 3)}
CROP_FRAMES = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["codec", "vocoder"])
    parser.add_argument("clip", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    clip = read_audio(options.clip)[: round(options.seconds * SAMPLE_RATE)]
    data = options.workdir / "data"
    if not data.exists():  # The codec stage needs two speakers, so the clip stands for both.
        store_utterances([Utterance(name, clip, name) for name in "ab"], data)

    training = replace(
        gan_training(options.steps, 2e-3),
        betas=(0.8, 0.99),
        decay="cosine",
        final_share=0.05,
        warmup_share=0.03,
    )
    shared = {
        "name": "fit",
        "rows": 4,
        "discriminators": WaveformDiscriminators(width=2),
        "training": training,
    }
    if options.model == "codec":
        aggregator = AggregatorConfig(TransformerConfig(1, 32, 2, 2, 64), features=16)
        model = CodecConfig(WaveformNetworks(**NARROW), 256, 16, aggregator, CROP_FRAMES)
        stage = CodecStage(model=model, loss_weights={"contrast": 0.0}, **shared)
    else:
        stage = VocoderStage(model=VocoderConfig(**NARROW), crop_frames=CROP_FRAMES, **shared)
    run = run_experiment(Experiment((stage,), data=str(data)), options.workdir)

    if options.model == "codec":
        codec = us.load(run.output("fit"))
        made = codec.decode(codec.encode((clip, SAMPLE_RATE)))
    else:
        params = jax.tree.map(np.asarray, run.model("fit").params["vocoder"])
        player = MelPlayer.by_vocoder(Vocoder(stage.model), params, 18)
        made = np.concatenate([player.feed(clip_frames(clip, on_mel=True)), player.close()])[
            : len(clip)
        ]
    write_audio(options.workdir / "made.wav", made)
    print(f"STOI {(score := stoi(clip, made) or 0):.3f}")
    sys.exit(score < 0.8)


if __name__ == "__main__":
    main()
