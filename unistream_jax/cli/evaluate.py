"""`unistream eval asr` and `unistream eval tts`"""

import json
from dataclasses import dataclass
from typing import Any

from tyro.conf import FlagCreatePairsOff

import unistream_jax


@dataclass(frozen=True)
class _Eval:
    model: str
    """A model folder."""
    data: str
    """A folder made by `unistream prepare`."""
    split: str = "validation"
    limit: int | None = None
    """Score only this many utterances."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object, with every utterance's result."""

    def print(self, result: dict[str, Any]) -> None:
        if self.json:
            print(json.dumps(result))
            return
        for name, value in result.items():
            if name != "items":
                print(f"{name:<26}{value}")


@dataclass(frozen=True)
class EvalAsr(_Eval):
    """Score recognition: error rates in percent, emission delay, speed."""

    def run(self) -> None:
        from unistream_jax.data.shards import DataSet
        from unistream_jax.evaluation.asr import evaluate_asr

        split = DataSet(self.data)[self.split]
        self.print(evaluate_asr(unistream_jax.load(self.model), split, self.limit))


@dataclass(frozen=True)
class EvalTts(_Eval):
    """Score synthesis: error rates in percent, voice similarity, speed."""

    judge: str = "facebook/wav2vec2-base-960h"
    """A wav2vec2 CTC model; or "self", which needs no torch and leaves out voice similarity."""
    seed: int = 0

    def run(self) -> None:
        from unistream_jax.data.shards import DataSet
        from unistream_jax.evaluation.tts import OwnEars, Recognizer, evaluate_tts
        from unistream_jax.judges.resemblyzer import Resemblyzer
        from unistream_jax.judges.wav2vec2 import Wav2Vec2

        split, model = DataSet(self.data)[self.split], unistream_jax.load(self.model)
        judge: Recognizer = OwnEars(model) if self.judge == "self" else Wav2Vec2(self.judge)
        embed = None if self.judge == "self" else Resemblyzer().embed
        self.print(evaluate_tts(model, split, judge, embed, self.limit, self.seed))
