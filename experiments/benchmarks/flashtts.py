"""Times a FlashTTS session on random weights, with the text ready or paced.

    python experiments/benchmarks/flashtts.py --preset small
    python experiments/benchmarks/flashtts.py --preset 0.5b --vocoder   # a GPU

Random weights say nothing about acceptance, so each checked draft stands with a fixed chance.
It needs no audio or data library.
"""

import argparse
import json
import time
import warnings
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.errors import CutOffWarning
from unistream_jax.evaluation.latency import drafting_summary, latency_summary, paced_latency
from unistream_jax.flashtts.batches import TrackLayout
from unistream_jax.flashtts.model import MtpHeadsConfig, TrackModelConfig
from unistream_jax.flashtts.presets import PRESETS
from unistream_jax.flashtts.session import FlashTts
from unistream_jax.flashtts.token_step import Drafts, TokenStep, Verification
from unistream_jax.speech.vocoder import VocoderConfig
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder


def random_model(options: argparse.Namespace) -> FlashTts:
    preset, text = PRESETS[options.preset], TextTokenizer.train(["word"], 280)
    layout = TrackLayout(
        preset.tokenizer.codes, preset.tokenizer.speaker.features, max_text_tokens=32
    )
    sizes = {"codes": layout.codes, "speaker_features": layout.speaker_features}
    config = ModelConfig(
        flashtts=TrackModelConfig(preset.backbone, layout, vocabulary=text.size),
        draft_heads=MtpHeadsConfig(
            max(1, *options.heads), preset.backbone.width, preset.backbone.hidden
        ),
        token_to_mel=replace(preset.token_to_mel, distilled=True, **sizes),
        vocoder=VocoderConfig() if options.vocoder else None,
        default_speaker=(1.0,) * layout.speaker_features,
    )
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: config.init_params(jax.random.key(0)))
    params = jax.tree.map(lambda x: 0.02 * rng.standard_normal(x.shape, np.float32), shapes)
    params["flashtts"]["speech_bias"][-1] = -1e4  # It never stops.

    @dataclass(frozen=True)
    class FixedAcceptance(TokenStep):
        def verify(self, drafts: Drafts, probs: Any, logits: Any, key: Any) -> Verification:
            stands = jax.random.uniform(key, (self.heads,)) < options.acceptance
            accepted = jnp.minimum(jnp.cumprod(stands.astype(int)).sum(), drafts.made)
            return super().verify(drafts, probs, logits, key)._replace(accepted=accepted)

    model = FlashTts(ModelFolder(config, params, text))
    model.token_step = FixedAcceptance
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", choices=PRESETS, default="small")
    parser.add_argument("--heads", type=int, nargs="+", default=[0, 3])
    parser.add_argument("--acceptance", type=float, default=0.55, help="of each checked draft")
    parser.add_argument("--words", type=int, default=10, help="each gives 0.8 s of speech")
    parser.add_argument("--pace", type=float, default=30, help="words a second, for the paced run")
    parser.add_argument("--vocoder", action="store_true", help="in place of phase reconstruction")
    parser.add_argument("--json", action="store_true", help="end on one JSON line")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", CutOffWarning)
    model = random_model(options)
    for heads in options.heads:
        model.sampling = replace(model.sampling, heads=heads)
        paced_latency(model.speak(), "word", 1000)  # Compiles.
        started, session = time.perf_counter(), model.speak()
        session.feed("word " * options.words)
        seconds = sum(map(len, session.close())) / SAMPLE_RATE
        factor = (time.perf_counter() - started) / seconds
        paced = latency_summary([paced_latency(model.speak(), "word " * 32, options.pace)])
        rows.append(
            {
                "heads": heads,
                "tokens_per_pass": drafting_summary([session.drafting])["tokens_per_pass"],
                "real_time_factor": round(factor, 4),
                "text_ready_ms": latency_summary([session.latency])["first_packet_ms"],
                **paced,
            }
        )
    print(f"{options.preset}, acceptance {options.acceptance}, on {jax.devices()[0].device_kind}")
    for cells in (rows[0], *(row.values() for row in rows)):
        print("".join(f"{cell:>18}" for cell in cells))
    if options.json:
        print(json.dumps({"results": rows}))


if __name__ == "__main__":
    main()
