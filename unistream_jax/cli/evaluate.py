"""`unistream eval asr`, `tts`, `codec` and `conversion`"""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import FlagCreatePairsOff

from unistream_jax.cli.sampling import SamplingOptions
from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.data.shards import Split
    from unistream_jax.judges.choice import Recognizer


@dataclass(frozen=True)
class _Eval:
    model: str
    """A model folder."""
    data: str
    """A folder made by `unistream prepare`."""
    split: str | None = None
    """By default `validation`, or else the data set's only split."""
    limit: int | None = None
    """Score only this many utterances."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object, with every utterance's result."""

    def utterances(self) -> "Split":
        from unistream_jax.data.shards import DataSet

        data = DataSet(self.data)
        return data[self.split or (min(data.splits) if len(data.splits) == 1 else "validation")]

    def print(self, result: dict[str, Any]) -> None:
        if self.json:
            print(json.dumps(result))
            return
        for name, value in result.items():
            if name == "rounds":
                print(*(f"round {n:<20}{row}" for n, row in enumerate(value, start=1)), sep="\n")
            elif name != "items":
                print(f"{name:<26}{value}")


@dataclass(frozen=True)
class EvalAsr(_Eval):
    """Score recognition: error rates in percent, emission delay, speed."""

    def run(self) -> None:
        from unistream_jax.evaluation.asr import evaluate_asr
        from unistream_jax.streaming.loading import load_as
        from unistream_jax.streaming.model import StreamingModel

        split = self.utterances()
        self.print(evaluate_asr(load_as(self.model, StreamingModel), split, self.limit))


@dataclass(frozen=True)
class EvalTts(SamplingOptions, _Eval):
    """Score synthesis: error rates in percent, voice similarity, speed."""

    judge: str = "facebook/wav2vec2-base-960h"
    """Whisper or wav2vec2. "self" (a Uni-Stream) and "hums" need no torch, and skip similarity."""
    pace: float = 30
    """Words a second at which text arrives, for FlashTTS's latency breakdown."""
    seed: int = 0

    def run(self) -> None:
        from unistream_jax.evaluation.hum_judge import HumJudge
        from unistream_jax.evaluation.tts import OwnEars, evaluate_tts
        from unistream_jax.judges.choice import open_recognizer
        from unistream_jax.judges.resemblyzer import Resemblyzer
        from unistream_jax.streaming.loading import load_as
        from unistream_jax.streaming.model import StreamingModel
        from unistream_jax.streaming.speaking import Speaking

        split = self.utterances()
        model = load_as(self.model, StreamingModel if self.judge == "self" else Speaking)
        model.sampling = self.sampling(model)
        own: dict[str, Recognizer] = {"self": OwnEars(model), "hums": HumJudge()}
        judge = own.get(self.judge) or open_recognizer(self.judge)
        embed = None if self.judge in own else Resemblyzer().embed
        self.print(evaluate_tts(model, split, judge, embed, self.limit, self.seed, self.pace))


@dataclass(frozen=True)
class _EvalCodec(_Eval):
    judge: str = "openai/whisper-small"
    """Whisper or wav2vec2, as a hub id or a folder; or "none", for no error rates."""
    speakers: str = "resemblyzer"
    """The judge of similarity; or a WavLM model, such as microsoft/wavlm-base-plus-sv."""

    def recognizer(self) -> "Recognizer | None":
        from unistream_jax.judges.choice import open_recognizer

        return None if self.judge == "none" else open_recognizer(self.judge)


@dataclass(frozen=True)
class EvalCodec(_EvalCodec):
    """Score a codec's resynthesis: STOI, PESQ, V/UV F1, error rates, similarity, code use."""

    def run(self) -> None:
        from unistream_jax.evaluation import signal_scores
        from unistream_jax.evaluation.codec import Score, evaluate_codec
        from unistream_jax.judges.choice import open_speaker_judge
        from unistream_jax.progress import say
        from unistream_jax.streaming.codec import Codec
        from unistream_jax.streaming.loading import load_as

        split, model = self.utterances(), load_as(self.model, Codec)
        speakers = open_speaker_judge(self.speakers)
        scores: dict[str, Score] = {
            "stoi": signal_scores.stoi,
            "pesq": signal_scores.pesq,
            "voicing_f1": signal_scores.voicing_f1,
            "similarity": lambda one, other: signal_scores.similarity(speakers, one, other),
        }
        if not find_spec("pesq"):
            say("PESQ needs the 'pesq' extra, so it counts as unscored")
            scores["pesq"] = lambda original, made: None
        result = evaluate_codec(model, split, scores, self.recognizer(), self.limit)
        self.print({"speakers": speakers.name} | result)


@dataclass(frozen=True)
class EvalConversion(_EvalCodec):
    """Score voice conversion: error rates and similarity, once or round after round."""

    rounds: int = 1
    """Convert each result again, to the same voice. The paper has 5 conversions."""
    plot: Path | None = None
    """A .png, .svg or .pdf file for the scores by round."""
    seed: int = 0

    def run(self) -> None:
        from unistream_jax.evaluation.conversion import evaluate_conversion, plot_drift
        from unistream_jax.judges.choice import open_speaker_judge
        from unistream_jax.streaming.codec import Codec
        from unistream_jax.streaming.loading import load_as

        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UserError(f"{self.plot}: the plot must be a .png, .svg or .pdf file")
        split, model = self.utterances(), load_as(self.model, Codec)
        judges = open_speaker_judge(self.speakers), self.recognizer()
        result = evaluate_conversion(model, split, *judges, self.rounds, self.limit, self.seed)
        self.print(result)
        if self.plot:
            plot_drift(result, self.plot)
