"""Fits a small waveform codec or vocoder to one clip, with every kind of discriminator.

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
from unistream_jax import cyclecodec
from unistream_jax.audio.files import read_audio, write_audio
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.data.speaker_crops import clip_frames
from unistream_jax.evaluation.signal_scores import stoi
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.serving.mel_player import MelPlayer
from unistream_jax.speech.vocoder import Vocoder

SIZES = {"width": 128, "block_taps": (3, 7), "dilations": (1, 3)}
CROP_FRAMES = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["codec", "vocoder"], help="what to fit")
    parser.add_argument("clip", type=Path, help="an audio file")
    parser.add_argument("--workdir", type=Path, required=True, help="the work folder")
    parser.add_argument("--seconds", type=float, default=2.0, help="how much of the clip to fit")
    parser.add_argument("--steps", type=int, default=600, help="the training steps")
    options = parser.parse_args()
    clip = read_audio(options.clip)[: round(options.seconds * SAMPLE_RATE)]
    data = options.workdir / "data"
    if not data.exists():  # The codec stage needs two speakers, so the clip stands for both.
        store_utterances([us.Utterance(name, clip, name) for name in "ab"], data)

    training = replace(
        us.gan_training(options.steps, 2e-3),
        betas=(0.8, 0.99),
        decay="cosine",
        final_share=0.05,
        warmup_share=0.03,
    )
    shared = {
        "name": "fit",
        "rows": 4,
        "discriminators": cyclecodec.WaveformDiscriminators(width=2),
        "training": training,
    }
    if options.model == "codec":
        aggregator = cyclecodec.AggregatorConfig(us.TransformerConfig(1, 32, 2, 2, 64), features=16)
        networks = cyclecodec.WaveformNetworks(**SIZES)
        model = cyclecodec.CodecConfig(networks, 256, 16, aggregator, CROP_FRAMES)
        stage = cyclecodec.CodecStage(model=model, loss_weights={"contrast": 0.0}, **shared)
    else:
        stage = us.VocoderStage(model=us.VocoderConfig(**SIZES), crop_frames=CROP_FRAMES, **shared)
    run = us.run_experiment(us.Experiment((stage,), data=str(data)), options.workdir)

    if options.model == "codec":
        codec = cyclecodec.load(run.output("fit"))
        audio = codec.decode(codec.encode((clip, SAMPLE_RATE)))
    else:
        params = jax.tree.map(np.asarray, run.model("fit").params["vocoder"])
        player = MelPlayer.by_vocoder(Vocoder(stage.model), params, 18)
        audio = np.concatenate([player.feed(clip_frames(clip, on_mel=True)), player.close()])
        audio = audio[: len(clip)]
    write_audio(options.workdir / "made.wav", audio)
    print(f"STOI {(score := stoi(clip, audio) or 0):.3f}")
    sys.exit(score < 0.8)


if __name__ == "__main__":
    main()
