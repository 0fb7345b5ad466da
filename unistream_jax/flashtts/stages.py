"""The stages that train the language model, the MTP heads and the decoder, and export them."""

import functools
import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from unistream_jax.data import costs
from unistream_jax.data.labels import Label
from unistream_jax.data.packed_source import CHUNK_STEPS, dealt_rows
from unistream_jax.data.rejections import DataRequirement
from unistream_jax.data.shards import DataSet
from unistream_jax.data.share import Share
from unistream_jax.errors import UserError
from unistream_jax.flashtts.batches import (
    GROUP_STEPS,
    TokenCrops,
    TokenSplit,
    TrackLayout,
    Tracks,
    TrackSource,
    label_words,
    require_fit,
)
from unistream_jax.flashtts.model import (
    MtpHeads,
    MtpHeadsConfig,
    TokenSampling,
    TrackModel,
    TrackModelConfig,
)
from unistream_jax.flashtts.objectives import FlowObjective, MtpObjective, TrackObjective
from unistream_jax.flashtts.token_to_mel import BLOCK_TOKENS, TokenToMel, TokenToMelConfig
from unistream_jax.flashtts.tokenizer_stages import tokens_stage
from unistream_jax.layers.execution import cast_for_inference, compute_dtype
from unistream_jax.layers.language_model import LanguageModelConfig
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.losses.mean_flow import FlowTimes
from unistream_jax.progress import say
from unistream_jax.recipes.experiment import DryRun, Run
from unistream_jax.recipes.export_stage import ExportStage
from unistream_jax.recipes.model_stage import ModelStage
from unistream_jax.schema import require_positive, require_range
from unistream_jax.text.segments import text_tokens
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.text.words import spaced
from unistream_jax.train.feed import Feed
from unistream_jax.train.state import Learner
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder

_OPEN_LANGUAGE_SHARE = 0.1  # These utterances teach the model to speak with no language given.
_SHORTEST_STEP_SECONDS = 0.005


@dataclass(frozen=True, kw_only=True)
class _TrackStage(ModelStage):
    tokens: str = "tokens"
    row_length: int

    has_transformer = True

    def _layout_owner(self, run: Run) -> str:
        """The stage whose settings hold the languages and the longest text."""
        return self.name

    def data_requirements(self, run: Run) -> list[DataRequirement]:
        start, owner = self.starting_point(run), self._layout_owner(run)
        layout = self.model_of(start).config.layout
        tokens_of = functools.cache(functools.partial(text_tokens, start.text))

        def require(label: Label, row_length: int, max_text_tokens: int) -> None:
            text = sum(len(tokens_of(word)) for word in label_words(label))
            require_fit(label, text, replace(layout, max_text_tokens=max_text_tokens), row_length)

        def advice(rejected: Sequence[tuple[Label, str]]) -> list[str]:
            tags = {label.language.lower() for label, why in rejected if "`languages`" in why}
            languages = json.dumps([*layout.languages, *sorted(tags)], separators=(",", ":"))
            return [f"{owner}.languages={shlex.quote(languages)}"] if tags else []

        limits = {
            f"{self.name}.row_length": self.row_length,
            f"{owner}.max_text_tokens": layout.max_text_tokens,
        }
        return [DataRequirement(self.name, run.sample(self.tokens), limits, require, advice)]

    def model_of(self, start: ModelFolder) -> TrackModel:
        assert start.config.flashtts is not None
        dtype = compute_dtype(self.training.precision)
        return TrackModel(start.config.flashtts, dtype, self.training.execution)

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        layout, seed = self.model_of(start).config.layout, run.seed(self.name)
        sources = {
            name: TrackSource(split, layout, start.text, self.row_length, seed)
            for name, split in DataSet(run.output(self.tokens)).splits.items()
        }
        if not len(sources["train"]):
            raise UserError(f"{self.name}: no example is left; {sources['train'].rejected}")
        say(f"{self.name}: {sources['train'].utterances} examples; {sources['train'].rejected}")

        count = self.rows

        @functools.cache
        def dealt(source: TrackSource) -> Any:
            return dealt_rows([source], [1], count, seed, share)

        def batch(source: TrackSource, key: tuple[int, ...]) -> Tracks:
            chosen = zip(share.of(count), dealt(source)[key[-1]], strict=True)
            rows = [
                source.row(row, np.random.default_rng([*key, place]), _OPEN_LANGUAGE_SHARE)
                for place, (_, row) in chosen
            ]
            return jax.tree.map(lambda *parts: np.stack(parts), *rows)

        return replace(
            self.drawn(run, {name: s for name, s in sources.items() if len(s)}, batch),
            shortest_step_seconds=_SHORTEST_STEP_SECONDS,
            chunk_steps=CHUNK_STEPS if sources["train"].in_blocks else 1,
            shrink=Tracks.sparse,
            restore=Tracks.dense,
        )

    def input_seconds(self, run: Run) -> float:
        return self.rows * self.row_length * costs.TRACK_POSITION

    def blank_batch(self, start: ModelFolder) -> Tracks:
        features = self.model_of(start).config.layout.speaker_features
        empty = Tracks.empty(self.rows, self.row_length, speaker=features)
        return empty._replace(segments=empty.segments + 1)


def _matrix_values(start: ModelFolder, *prefixes: str) -> int:
    shapes = start.config.shapes().items()
    return sum(math.prod(shape) for name, shape in shapes if name.startswith(prefixes))


@dataclass(frozen=True, kw_only=True)
class LanguageStage(_TrackStage):
    """The transformer is the architecture `model`, or the text model of the stage `backbone`."""

    name: str = "language_model"
    model: TransformerConfig | None = None
    backbone: str | None = None
    text_tokens: int = 1024  # At most, for the text tokenizer that `model` gets.
    languages: tuple[str, ...] = ("en",)
    language_track: bool = True
    max_text_tokens: int = 128
    name_words: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "rows", "row_length", "text_tokens")
        TrackLayout(languages=self.languages, max_text_tokens=self.max_text_tokens)
        if bool(self.model) == bool(self.backbone):
            raise UserError("takes either `model` or `backbone`")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.tokens, *([self.backbone] if self.backbone else []))

    def check(self, run: Run) -> None:
        if self.backbone and self.text_tokens != LanguageStage.text_tokens:
            raise UserError(f"{self.name}.text_tokens has no effect with a backbone's tokenizer")
        super().check(run)

    def starting_point(self, run: Run) -> ModelFolder:
        tokens = tokens_stage(run, self.tokens)
        layout = TrackLayout(*tokens.sizes(run), self.languages, self.max_text_tokens)
        language, weights, text = self._text_model(run)
        network = TrackModelConfig(
            language.backbone, layout, self.language_track, vocabulary=language.vocabulary
        )
        voice = np.zeros(layout.speaker_features)
        if not isinstance(run, DryRun):
            split = TokenSplit(DataSet(run.output(self.tokens))["train"])
            voice = split.voice(0, np.random.default_rng(0))
        maker = tokens.maker(run)
        config = replace(maker.config, flashtts=network, default_speaker=tuple(voice.tolist()))
        return ModelFolder(config, maker.params | {"flashtts": weights}, text)

    def _texts(self, run: Run) -> DataSet | None:
        """Until there are speech tokens, their data set has the same words."""
        if isinstance(run, DryRun):
            return run.known_data(tokens_stage(run, self.tokens))
        return DataSet(run.output(self.tokens))

    def _text_model(self, run: Run) -> tuple[LanguageModelConfig, dict[str, Any], TextTokenizer]:
        if self.model:
            text, data = TextTokenizer.of_size(self.text_tokens), self._texts(run)
            if data:
                labels = data["train"].sample_labels()
                words = [word for label in labels for word in spaced(label.text).split()]
                text = TextTokenizer.train(words, self.text_tokens)
            return LanguageModelConfig(self.model, vocabulary=text.size), {}, text
        folder = run.model(str(self.backbone))
        if folder.config.language_model is None:
            raise UserError(f"{self.name}: the backbone '{self.backbone}' is no text model")
        weights = {n: x for n, x in folder.params["language_model"].items() if n != "lm_head"}
        return folder.config.language_model, weights, folder.text

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        objective = TrackObjective(self.model_of(start), self.name_words)
        flops = 6.0 * _matrix_values(start, "flashtts/backbone/", "flashtts/speech_lm_head")
        return Learner(
            objective.init,
            objective,
            {"speech_errors": 0.0},
            warm_start={"flashtts": start.params["flashtts"]},
            work=functools.partial(Tracks.work, flops_per_token=flops),
        )


@dataclass(frozen=True, kw_only=True)
class MtpStage(_TrackStage):
    """Each head learns the data's tokens, and the backbone's distribution by `kl_share`."""

    name: str = "heads"
    start: str = "language_model"
    heads: int = 3
    kl_share: float = 0.0

    def __post_init__(self) -> None:
        require_positive(self, "rows", "row_length", "heads")
        require_range(self, 0, 1, "kl_share")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.tokens, self.start)

    def _layout_owner(self, run: Run) -> str:
        start = run.experiment[self.start]
        return start._layout_owner(run) if isinstance(start, _TrackStage) else self.start

    def starting_point(self, run: Run) -> ModelFolder:
        start = run.model(self.start)
        if start.config.flashtts is None:
            raise UserError(f"{self.name}: '{self.start}' holds no FlashTTS language model")
        backbone = start.config.flashtts.backbone
        heads = MtpHeadsConfig(self.heads, backbone.width, backbone.hidden)
        return replace(start, config=replace(start.config, draft_heads=heads))

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        model, heads = self.model_of(start), start.config.draft_heads
        assert heads is not None
        shares = {"ce": 1 - self.kl_share, "kl": self.kl_share, "overlap": 0.0}
        flops = 2.0 * _matrix_values(start, "flashtts/backbone/") + 6.0 * _matrix_values(
            start, "draft_heads/"
        )
        flops += (2.0 + 4 * self.heads) * _matrix_values(start, "flashtts/speech_lm_head")
        return Learner(
            lambda key: {"draft_heads": heads.init_params(key)},
            MtpObjective(model, MtpHeads(heads)),
            {f"{term}_{k + 1}": x for term, x in shares.items() for k in range(self.heads)},
            constants=cast_for_inference(start.params["flashtts"], model.dtype),
            work=functools.partial(Tracks.work, flops_per_token=flops),
        )


@dataclass(frozen=True, kw_only=True)
class FlowStage(ModelStage):
    """A teacher is the architecture `model`. A student starts as a copy of the stage `teacher`."""

    tokens: str = "tokens"
    model: TokenToMelConfig | None = None
    teacher: str | None = None
    row_blocks: int = 16
    times: FlowTimes = FlowTimes()

    derived = ("model.codes", "model.speaker_features", "model.distilled")

    def __post_init__(self) -> None:
        require_positive(self, "rows", "row_blocks")
        if bool(self.model) == bool(self.teacher):
            raise UserError("takes either `model` or `teacher`")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.tokens, *([self.teacher] if self.teacher else []))

    def starting_point(self, run: Run) -> ModelFolder:
        tokens = tokens_stage(run, self.tokens)
        if not tokens.keep_mel:
            raise UserError(f"{self.name}: needs {self.tokens}.keep_mel=true")
        if self.model:
            codes, features = tokens.sizes(run)
            network = replace(self.model, codes=codes, speaker_features=features, distilled=False)
            return ModelFolder(ModelConfig(token_to_mel=network), {})
        teacher = run.model(str(self.teacher))
        if (taught := teacher.config.token_to_mel) is None or taught.distilled:
            raise UserError(f"{self.name}: '{self.teacher}' is no flow-matching teacher")
        return replace(teacher, config=ModelConfig(token_to_mel=replace(taught, distilled=True)))

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        config = start.config.token_to_mel
        assert config is not None
        usual = TokenToMel(replace(config, distilled=False), compute_dtype(self.training.precision))
        objective = FlowObjective(usual, self.times)
        if self.teacher:  # The student stays in fp32: its target holds its own derivative.
            objective = FlowObjective(TokenToMel(config), self.times, usual)
        return Learner(
            start.config.init_params,
            objective,
            warm_start=start.params,
            constants=start.params.get("token_to_mel", {}),
            work=TokenCrops.work,
        )

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        splits = DataSet(run.output(self.tokens)).splits
        sources = {n: TokenSplit(s) for n, s in splits.items()}
        rows, length = self.rows, self.row_blocks * BLOCK_TOKENS
        feed = self.drawn(run, sources, lambda s, key: s.crops(rows, length, key, share))
        return replace(feed, chunk_steps=GROUP_STEPS if sources["train"].in_groups else 1)

    def input_seconds(self, run: Run) -> float:
        return self.rows * costs.TOKEN_CROP

    def blank_batch(self, start: ModelFolder) -> TokenCrops:
        assert start.config.token_to_mel is not None
        features = start.config.token_to_mel.speaker_features
        return TokenCrops.empty(list(range(self.rows)), self.row_blocks * BLOCK_TOKENS, features)


@dataclass(frozen=True, kw_only=True)
class FlashExportStage(ExportStage):
    model: str = "heads"
    parts: tuple[str, ...] | None = ("student",)
    sampling: TokenSampling = TokenSampling()
    output = "flashtts"

    def assemble(self, run: Run) -> ModelFolder:
        whole = super().assemble(run)
        speaks, decodes = whole.config.flashtts, whole.config.token_to_mel
        if not (speaks and decodes) or speaks.layout.codes != decodes.codes:
            raise UserError(f"{self.name}: needs a language model and a decoder of the same tokens")
        return replace(whole, config=replace(whole.config, token_sampling=self.sampling))
