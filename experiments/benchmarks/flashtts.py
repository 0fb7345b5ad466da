"""Times a FlashTTS session on random weights, with the text ready or paced.

    python experiments/benchmarks/flashtts.py --preset small
    python experiments/benchmarks/flashtts.py --preset 0.5b --vocoder   # a GPU

Random weights say nothing about acceptance, so each checked draft token is accepted with a fixed
probability. It needs no audio or data library.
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

import unistream_jax as us
from unistream_jax import flashtts
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.flashtts.config import DefaultSpeaker
from unistream_jax.flashtts.session import latency_summary
from unistream_jax.flashtts.token_step import Drafts, TokenStep, Verification
from unistream_jax.flashtts.token_stream import TokenBatch, drafting_summary
from unistream_jax.text.tokenizer import TextTokenizer


def random_model(options: argparse.Namespace) -> flashtts.FlashTts:
    tokenizer, backbone, decoder = flashtts.PRESETS[options.preset]
    text, features = TextTokenizer.train(["word"], 280), tokenizer.speaker.features
    layout = flashtts.TrackLayout(tokenizer.codes, features, max_text_tokens=32)
    heads = max(1, *options.heads)
    config = flashtts.ModelConfig(
        flashtts=flashtts.TrackModelConfig(backbone, layout, vocabulary=text.size),
        draft_heads=flashtts.MtpHeadsConfig(heads, backbone.width, backbone.hidden),
        token_to_mel=replace(
            decoder, distilled=True, codes=layout.codes, speaker_features=features
        ),
        vocoder=us.VocoderConfig() if options.vocoder else None,
        default_speaker=DefaultSpeaker((1.0,) * features),
    )
    rng, folder = np.random.default_rng(0), us.ModelFolder(vars(config), text=text)
    shapes = jax.eval_shape(lambda: folder.init_params(jax.random.key(0)))
    params = jax.tree.map(lambda x: 0.02 * rng.standard_normal(x.shape, np.float32), shapes)
    params["flashtts"]["speech_bias"][-1] = -1e4  # The model never stops.

    @dataclass(frozen=True)
    class FixedAcceptance(TokenStep):
        def verify(self, drafts: Drafts, probs: Any, logits: Any, key: Any) -> Verification:
            passes = jax.random.uniform(key, (self.heads,)) < options.acceptance
            accepted = jnp.minimum(jnp.cumprod(passes.astype(int)).sum(), drafts.valid)
            return super().verify(drafts, probs, logits, key)._replace(accepted=accepted)

    class Model(flashtts.FlashTts):
        def token_batch(self, slots: int, sampling: Any) -> TokenBatch:
            batch = super().token_batch(slots, sampling)
            batch.step = FixedAcceptance(**vars(batch.step))
            return batch

    return Model(replace(folder, params=params))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--preset", choices=flashtts.PRESETS, default="small", help="the model size"
    )
    parser.add_argument("--heads", type=int, nargs="+", default=[0, 3], help="numbers of MTP heads")
    parser.add_argument(
        "--acceptance",
        type=float,
        default=0.55,
        help="the probability of accepting a checked draft token",
    )
    parser.add_argument(
        "--words", type=int, default=10, help="the text's length; each word gives 0.8 s of speech"
    )
    parser.add_argument("--pace", type=float, default=30, help="words a second, for the paced run")
    parser.add_argument(
        "--vocoder", action="store_true", help="use a vocoder in place of phase reconstruction"
    )
    parser.add_argument("--json", action="store_true", help="end on one JSON line")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", us.CutOffWarning)
    model = random_model(options)
    for heads in options.heads:
        model.sampling = replace(model.sampling, heads=heads)
        model.speak().paced_latency("word", 1000)  # Compiles.
        started, session = time.perf_counter(), model.speak()
        session.feed("word " * options.words)
        seconds = sum(map(len, session.close())) / SAMPLE_RATE
        factor = (time.perf_counter() - started) / seconds
        paced = latency_summary([model.speak().paced_latency("word " * 32, options.pace)])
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
