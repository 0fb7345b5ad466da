"""`unistream eval`"""

import json
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import FlagCreatePairsOff

from unistream_jax.cli.output import local_path
from unistream_jax.cli.sampling import SamplingOptions
from unistream_jax.errors import UserError
from unistream_jax.locations import locate

if TYPE_CHECKING:
    from unistream_jax.data.shards import Split
    from unistream_jax.evaluation.panel import Panel
    from unistream_jax.evaluation.result import Result

ProtocolName = Literal["plain", "whisper", "seed-tts"]


@dataclass(frozen=True, kw_only=True)
class _Eval:
    model: str
    """A model folder."""
    data: str
    """A folder made by `unistream prepare`."""
    split: str | None = None
    """A split, or all. By default all of a test set, and `validation` of a training corpus."""
    limit: int | None = None
    """Score only this many utterances."""
    out: Path | None = None
    """A folder for result.json and report.html. With it, the same command again resumes."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object, with every utterance's result."""

    def utterances(self) -> "Split":
        from unistream_jax.data.shards import DataSet
        from unistream_jax.evaluation.scored_split import scored_split

        return scored_split(
            DataSet(self.data), self.split, locate(self.model) if self.model else None
        )

    def check_out(self, split: "Split | None", reusable: bool = True, **settings: Any) -> None:
        """A folder of version 1 is verified against `settings`, and resumes if it is `reusable`."""
        from unistream_jax.data.shards import DataSet
        from unistream_jax.evaluation.fingerprints import checksum
        from unistream_jax.evaluation.result_folder import require_usable, upgrade

        def checksums() -> dict[str, Any]:
            data = DataSet(self.data).fingerprint if split else checksum(Path(self.data))
            model = self.model and checksum(locate(self.model))
            named = {"command": type(self).__name__, "model": model, "data": data}
            return named | {"split": split and split.name} | settings

        if self.out:
            require_usable(local_path(self.out))
            upgrade(self.out, checksums, reusable)

    def finish(self, result: "Result") -> None:
        print(result.to_json() if self.json else result)
        if self.out:
            from unistream_jax.evaluation.result import REPORT
            from unistream_jax.evaluation.result_folder import save
            from unistream_jax.progress import say

            save(result, self.out)
            say(str(self.out / REPORT))


@dataclass(frozen=True, kw_only=True)
class EvalAsr(_Eval):
    """Score recognition: error rates in percent, emission delay, speed."""

    protocol: ProtocolName | None = None
    """By default whisper, or plain for a model with a closed vocabulary."""
    slots: int | None = None
    """Utterances to run at once, as one batch; by default up to 16."""
    language: str | None = None
    """Of the utterances that have none, for the normaliser. By default their text tells."""

    def run(self) -> None:
        from unistream_jax.evaluation.asr import evaluate_asr
        from unistream_jax.systems import load_as
        from unistream_jax.unistream.session import StreamingModel

        split, model = self.utterances(), load_as(self.model, StreamingModel)
        self.check_out(split)
        options = self.limit, self.protocol, self.out, self.slots, self.language
        self.finish(evaluate_asr(model, split, *options))


@dataclass(frozen=True, kw_only=True)
class EvalTts(SamplingOptions, _Eval):
    """Score synthesis: error rates in percent, voice similarity, UTMOS, speed."""

    model: str = ""
    """A model folder."""
    outputs: Path | None = None
    """In place of a model: a folder of <id>.wav that something else has made."""
    data: str
    """A folder made by `unistream prepare`, or a list of Seed-TTS-eval."""
    judge: str = "openai/whisper-large-v3"
    """Whisper or wav2vec2; or none. "self" (a Uni-Stream) and "hums" need no torch."""
    speakers: str = "wavlm-large-ecapa"
    """The judge of similarity; or resemblyzer, a WavLM x-vector model on the hub, or none."""
    quality: Literal["utmos", "none"] = "utmos"
    protocol: ProtocolName = "seed-tts"
    language: str | None = None
    """Of a list, whose text tells by default; or of a data set's utterances that have none."""
    slots: int | None = None
    """Texts for a Uni-Stream to speak at once, as one batch; by default up to 16."""
    pace: float = 30
    """Words a second at which text arrives, for FlashTTS's latency breakdown."""
    seed: int = 0

    def run(self) -> None:
        from unistream_jax.evaluation.panel import Panel
        from unistream_jax.evaluation.tts import OwnEars, evaluate_tts
        from unistream_jax.evaluation.tts_cases import cases_of_list, cases_of_split
        from unistream_jax.serving.tts import TtsModel
        from unistream_jax.systems import load_as
        from unistream_jax.torch_models.device import share_gpu_with_pytorch
        from unistream_jax.unistream.session import StreamingModel

        share_gpu_with_pytorch()
        if bool(self.model) == bool(self.outputs) or (self.outputs and self.judge == "self"):
            raise UserError("eval tts takes either --model, or --outputs and an outside judge")
        split = None if Path(self.data).is_file() else self.utterances()
        if split:
            cases = cases_of_split(split, self.limit, self.seed, self.language)
        else:
            cases = cases_of_list(Path(self.data), self.limit, self.language)
        model: Any = self.outputs or load_as(
            self.model, StreamingModel if self.judge == "self" else TtsModel
        )
        sampling = None
        if not self.outputs:
            model.sampling = self.sampling(model)
            sampling = asdict(model.sampling)
        # Version 1 recorded no list's prompts, and let a lone utterance be its own.
        reusable = bool(split and all(len(split.speakers.of(n)) > 1 for n in range(len(split))))
        drawn = {"sampling": sampling, "seed": self.seed, "limit": self.limit}
        self.check_out(split, reusable, **drawn, language=self.language)
        panel = Panel(
            OwnEars(model) if self.judge == "self" else self.judge, self.speakers, self.quality
        )
        result = evaluate_tts(
            model,
            cases,
            panel,
            self.protocol,
            seed=self.seed,
            folder=self.out,
            slots=self.slots,
            words_per_second=self.pace,
            split=split,
        )
        self.finish(result)


@dataclass(frozen=True, kw_only=True)
class _EvalCodec(_Eval):
    judge: str = "openai/whisper-small"
    """Whisper or wav2vec2, as a hub id or a folder; or none, for no error rates."""
    speakers: str = "resemblyzer"
    """The judge of similarity; or a WavLM model, such as microsoft/wavlm-base-plus-sv; or none."""

    def panel(self) -> "Panel":
        from unistream_jax.evaluation.panel import Panel

        return Panel(self.judge, self.speakers, "none")


@dataclass(frozen=True, kw_only=True)
class EvalCodec(_EvalCodec):
    """Score resynthesis by a codec or a speech tokenizer: STOI, PESQ, V/UV F1, error rates."""

    scores: tuple[Literal["stoi", "pesq", "voicing_f1"], ...] = ("stoi", "pesq", "voicing_f1")

    def run(self) -> None:
        from unistream_jax.cyclecodec.session import Codec
        from unistream_jax.evaluation import signal_scores
        from unistream_jax.evaluation.codec import evaluate_codec
        from unistream_jax.progress import say
        from unistream_jax.systems import load_as
        from unistream_jax.torch_models.device import share_gpu_with_pytorch
        from unistream_jax.unistream.session import StreamingModel

        share_gpu_with_pytorch()
        split = self.utterances()
        model = load_as(self.model, Codec, StreamingModel)
        panel = self.panel()
        self.check_out(split)
        scores: dict[str, Any] = {}
        for name in self.scores:
            if find_spec(library := {"stoi": "pystoi", "voicing_f1": "librosa"}.get(name, name)):
                scores[name] = getattr(signal_scores, name)
            else:
                panel.unavailable[name] = f"needs {library}"
                say(f"warning: {name} is left out: it needs {library}; see the extras in BUILD.md")
        self.finish(evaluate_codec(model, split, scores, panel, self.limit, self.out))


@dataclass(frozen=True, kw_only=True)
class EvalConversion(_EvalCodec):
    """Score voice conversion: error rates and similarity, once or round after round."""

    rounds: int = 1
    """Convert each result again, to the same voice. The paper has 5 conversions."""
    seed: int = 0

    def run(self) -> None:
        from unistream_jax.cyclecodec.session import Codec
        from unistream_jax.evaluation.conversion import evaluate_conversion
        from unistream_jax.systems import load_as
        from unistream_jax.torch_models.device import share_gpu_with_pytorch

        share_gpu_with_pytorch()
        split, model = self.utterances(), load_as(self.model, Codec)
        self.check_out(split)
        options = self.rounds, self.limit, self.seed, self.out
        self.finish(evaluate_conversion(model, split, self.panel(), *options))


@dataclass(frozen=True, kw_only=True)
class EvalProbe(_Eval):
    """Measure, layer by layer, how alike a word's states are across modalities and tasks."""

    baseline: str | None = None
    """A second model folder to draw beside it, such as the TTS specialist that it started from."""
    limit: int | None = 64
    seed: int = 0

    def run(self) -> None:
        from unistream_jax.compilation import use_compilation_cache
        from unistream_jax.unistream.probe import probe_layers
        from unistream_jax.weights.model_folder import ModelFolder

        use_compilation_cache()
        names, split = filter(None, (self.model, self.baseline)), self.utterances()
        models = {name: ModelFolder.open(locate(name), lazy=True) for name in names}
        self.check_out(split)
        self.finish(probe_layers(models, split, self.limit, self.seed, self.out))


@dataclass(frozen=True, kw_only=True)
class EvalCompare:
    """Give the difference between two runs' scores, with paired 95% intervals."""

    candidate: tuple[Path, ...]
    """A folder of `eval --out`, or a file of `eval --json`. Several count as one system's seeds."""
    baseline: tuple[Path, ...]
    resample: Literal["speaker", "prompt", "utterance"] | None = None
    """By default prompts for TTS and speakers otherwise; utterances where those are under 8."""
    json: FlagCreatePairsOff[bool] = False

    def run(self) -> None:
        from unistream_jax.evaluation.metrics import estimates, units
        from unistream_jax.evaluation.result import read_result

        if not (self.candidate and self.baseline):
            raise UserError("--candidate and --baseline each need a result")
        ours, theirs = ([*map(read_result, side)] for side in (self.candidate, self.baseline))
        differences = estimates(ours, theirs, self.resample)
        named: dict[str, Any] = {
            name: ours[0][name]
            for name in ("protocol", "judge", "speaker_judge")
            if name in ours[0]
        }
        named["resampled"] = units(ours[0]["items"], self.resample)[0]
        if self.json:
            print(json.dumps(named | {name: asdict(x) for name, x in differences.items()}))
            return
        print(*(f"{name:<26}{value}" for name, value in named.items()), sep="\n")
        print("candidate less baseline, with its 95% interval; * where that leaves out 0")
        for name, difference in differences.items():
            print(f"{name:<26}{difference}{' *' * (difference.low * difference.high > 0)}")
