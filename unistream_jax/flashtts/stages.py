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
from unistream_jax.data.packing import Share
from unistream_jax.data.rejections import DataRequirement
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import UserError
from unistream_jax.flashtts import batches
from unistream_jax.flashtts.batches import TokenCrops, TokenSplit, TrackLayout, Tracks, TrackSource
from unistream_jax.flashtts.config import DefaultSpeaker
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
from unistream_jax.recipes import import_export
from unistream_jax.recipes.experiment import Run
from unistream_jax.recipes.model_stage import ModelStage
from unistream_jax.schema import require_positive, require_range
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.text.words import spaced
from unistream_jax.train.feed import Feed
from unistream_jax.train.state import Learner
from unistream_jax.weights.model_folder import ModelFolder

_OPEN_LANGUAGE_SHARE = 0.1  # These utterances teach the model to work with no language given.
_SHORTEST_STEP_SECONDS = 0.005


@dataclass(frozen=True, kw_only=True)
class _TrackStage(ModelStage):
    """A stage whose batches are `Tracks`."""

    tokens: str = "tokens"
    row_length: int

    has_transformer = True

    def _layout_owner(self, run: Run) -> str:
        """Returns the stage whose settings hold the languages and the longest text."""
        return self.name

    def data_requirements(self, run: Run) -> list[DataRequirement]:
        start, owner = self.starting_point(run), self._layout_owner(run)
        layout = start.parts["flashtts"].layout
        tokens_of = functools.cache(functools.partial(batches.text_tokens, start.text))

        def require(label: Label, row_length: int, max_text_tokens: int) -> None:
            text = sum(len(tokens_of(word)) for word in batches.label_words(label))
            limited = replace(layout, max_text_tokens=max_text_tokens)
            batches.require_fit(label, text, limited, row_length)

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
        """Returns the language model, at this stage's precision."""
        dtype = compute_dtype(self.training.precision)
        return TrackModel(start.parts["flashtts"], dtype, self.training.execution)

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        layout, seed = start.parts["flashtts"].layout, run.seed(self.name)
        sources = {
            name: TrackSource(split, layout, start.text, self.row_length, seed)
            for name, split in DataSet(run.output(self.tokens)).splits.items()
        }
        if not len(sources["train"]):
            raise UserError(f"{self.name}: no example is left; {sources['train'].rejected}")
        say(f"{self.name}: {sources['train'].utterances} examples; {sources['train'].rejected}")

        @functools.cache
        def dealt(source: TrackSource) -> Any:
            return dealt_rows([source], [1], self.rows, seed, share)

        def batch(source: TrackSource, key: tuple[int, ...]) -> Tracks:
            chosen = zip(share.of(self.rows), dealt(source)[key[-1]], strict=True)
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
        features = start.parts["flashtts"].layout.speaker_features
        empty = Tracks.empty(self.rows, self.row_length, speaker=features)
        return empty._replace(segments=empty.segments + 1)


def _size(start: ModelFolder, *prefixes: str) -> int:
    """Counts the parameters whose flat names have one of the prefixes."""
    return sum(math.prod(x) for name, x in start.shapes().items() if name.startswith(prefixes))


@dataclass(frozen=True, kw_only=True)
class LanguageStage(_TrackStage):
    """Trains the language model to predict the next speech token. This is the paper's stage 1.

    Attributes:
        tokens: The `TokensStage` whose output it trains on.
        row_length: The number of positions in a packed row.
        model: The architecture of a transformer to train from scratch.
        backbone: In place of `model`, the stage whose pretrained text model it starts from.
        text_tokens: The largest vocabulary of the text tokenizer that is trained for `model`.
        languages: The language tags. Utterances in other languages are rejected.
        language_track: Whether the language's embedding is added to the input.
        max_text_tokens: The longest text of an utterance, and of a segment in a session.
        name_words: Whether to also predict the current and the next text token. This helps a model
            that trains from scratch, and needs word timestamps.
    """

    name: str = "language_model"
    model: TransformerConfig | None = None
    backbone: str | None = None
    text_tokens: int = 1024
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
        tokenizer, unknown = tokens.tokenizer_model(run), DefaultSpeaker(())
        parts = {**tokenizer.parts, "flashtts": network, "default_speaker": unknown}
        return ModelFolder(parts, tokenizer.params | {"flashtts": weights}, text)

    def initialized(self, run: Run, start: ModelFolder) -> ModelFolder:
        split = TokenSplit(DataSet(run.output(self.tokens))["train"])
        voice = split.voice(0, np.random.default_rng(0))
        return start.with_parts(default_speaker=DefaultSpeaker(tuple(voice.tolist())))

    def _text_model(self, run: Run) -> tuple[LanguageModelConfig, dict[str, Any], TextTokenizer]:
        if self.model:
            text, stored = TextTokenizer.of_size(self.text_tokens), run.known_output(self.tokens)
            # Until the speech tokens are stored, their source has the same words.
            if (
                data := DataSet(stored)
                if stored
                else run.known_data(tokens_stage(run, self.tokens))
            ):
                labels = data["train"].sample_labels()
                words = [word for label in labels for word in spaced(label.text).split()]
                text = TextTokenizer.train(words, self.text_tokens)
            return LanguageModelConfig(self.model, vocabulary=text.size), {}, text
        folder = run.model(str(self.backbone))
        if "language_model" not in folder.parts:
            raise UserError(f"{self.name}: the backbone '{self.backbone}' is no text model")
        weights = {n: x for n, x in folder.params["language_model"].items() if n != "lm_head"}
        return folder.parts["language_model"], weights, folder.text

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        objective = TrackObjective(self.model_of(start), self.name_words)
        flops = 6.0 * _size(start, "flashtts/backbone/", "flashtts/speech_lm_head")
        return Learner(
            objective.init,
            objective,
            {"speech_errors": 0.0},
            warm_start={"flashtts": start.params["flashtts"]},
            work=functools.partial(Tracks.work, flops_per_token=flops),
        )


@dataclass(frozen=True, kw_only=True)
class MtpStage(_TrackStage):
    """Trains the MTP heads on the frozen language model. This is the paper's stage 2.

    Attributes:
        tokens: The `TokensStage` whose output it trains on.
        row_length: The number of positions in a packed row.
        start: The stage that trained the language model.
        heads: The number of MTP heads.
        kl_share: The weight of the KL divergence from the backbone's distribution. The
            cross-entropy of the data's tokens gets the rest.
    """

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
        if "flashtts" not in start.parts:
            raise UserError(f"{self.name}: '{self.start}' holds no FlashTTS language model")
        backbone = start.parts["flashtts"].backbone
        heads = MtpHeadsConfig(self.heads, backbone.width, backbone.hidden)
        return start.with_parts(draft_heads=heads)

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        model, heads = self.model_of(start), start.parts["draft_heads"]
        shares = {"ce": 1 - self.kl_share, "kl": self.kl_share, "overlap": 0.0}
        flops = 2.0 * _size(start, "flashtts/backbone/") + 6.0 * _size(start, "draft_heads/")
        flops += (2.0 + 4 * self.heads) * _size(start, "flashtts/speech_lm_head")
        return Learner(
            lambda key: {"draft_heads": heads.init_params(key)},
            MtpObjective(model, MtpHeads(heads)),
            {f"{term}_{k + 1}": x for term, x in shares.items() for k in range(self.heads)},
            constants=cast_for_inference(start.params["flashtts"], model.dtype),
            work=functools.partial(Tracks.work, flops_per_token=flops),
        )


@dataclass(frozen=True, kw_only=True)
class FlowStage(ModelStage):
    """Trains the token-to-mel network: a teacher by flow matching, or a student by mean flow.

    Attributes:
        tokens: The `TokensStage` whose output it trains on.
        model: The architecture of a teacher.
        teacher: In place of `model`, the stage whose network a student copies and distils.
        row_blocks: The length of a crop, in blocks of six speech tokens.
        times: The distribution of the flow times.
    """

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
            return ModelFolder({"token_to_mel": network})
        teacher = run.model(str(self.teacher))
        if (config := teacher.parts.get("token_to_mel")) is None or config.distilled:
            raise UserError(f"{self.name}: '{self.teacher}' is no flow-matching teacher")
        student = {"token_to_mel": replace(config, distilled=True)}
        return replace(teacher.without_heads(), parts=student)

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        config, dtype = start.parts["token_to_mel"], compute_dtype(self.training.precision)
        teacher = TokenToMel(replace(config, distilled=False), dtype)
        objective = FlowObjective(teacher, self.times)
        if self.teacher:  # The student stays in fp32: its target holds its own derivative.
            objective = FlowObjective(TokenToMel(config), self.times, teacher)
        return Learner(
            start.init_params,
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
        return replace(feed, chunk_steps=batches.GROUP_STEPS if sources["train"].in_groups else 1)

    def input_seconds(self, run: Run) -> float:
        return self.rows * costs.TOKEN_CROP

    def blank_batch(self, start: ModelFolder) -> TokenCrops:
        features = start.parts["token_to_mel"].speaker_features
        return TokenCrops.empty(list(range(self.rows)), self.row_blocks * BLOCK_TOKENS, features)


@dataclass(frozen=True, kw_only=True)
class ExportStage(import_export.ExportStage):
    """Joins the trained networks into the model folder `<name>/flashtts`.

    Attributes:
        model: The stage with the language model, and the MTP heads if there are any.
        parts: The stages whose networks are added: a token-to-mel network, and perhaps a vocoder.
        sampling: The sampling settings that the model stores as its defaults.
    """

    model: str = "heads"
    parts: tuple[str, ...] | None = ("student",)
    sampling: TokenSampling = TokenSampling()
    output = "flashtts"

    def assemble(self, run: Run) -> ModelFolder:
        whole = super().assemble(run)
        model, decoder = whole.parts.get("flashtts"), whole.parts.get("token_to_mel")
        if not (model and decoder) or model.layout.codes != decoder.codes:
            raise UserError(f"{self.name}: needs a language model and a decoder of the same tokens")
        return whole.with_parts(token_sampling=self.sampling)
