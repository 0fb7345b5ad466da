"""The stages that train the speech tokenizer and store a data set's tokens."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float, Int

from unistream_jax.audio.mel import BATCH_MELS, HOP, MELS_PER_TOKEN, compress, token_bucket
from unistream_jax.batching import in_buckets
from unistream_jax.corpus.parts import Encoding, View, run_parts
from unistream_jax.data.augment import Augmentation
from unistream_jax.data.ctc_batches import CtcBatch, CtcSampler, centred_clip, magnitude_columns
from unistream_jax.data.packing import Share
from unistream_jax.data.rejections import Sample
from unistream_jax.data.shards import DataSet, Split
from unistream_jax.errors import UserError, first_line
from unistream_jax.flashtts.batches import token_columns
from unistream_jax.flashtts.objectives import SemanticObjective
from unistream_jax.flashtts.semantic_tokenizer import SemanticConfig, SemanticTokenizer
from unistream_jax.folders import is_finished
from unistream_jax.layers.execution import compute_dtype, on_device
from unistream_jax.locations import locate
from unistream_jax.progress import say
from unistream_jax.recipes.corpus_stages import CtcStage, EncodingStage, Hosts
from unistream_jax.recipes.experiment import Run
from unistream_jax.recipes.stage_inputs import path_fingerprints
from unistream_jax.train import hosts
from unistream_jax.train.feed import Feed
from unistream_jax.train.state import Learner
from unistream_jax.weights.model_folder import ModelFolder

_CODES, _FEATURES = 6561, 192  # External tokens and embeddings have the paper's sizes.
_SLACK_TOKENS = 3  # Tokenizers differ in how they treat a clip's ends.
Coded = tuple[Int[np.ndarray, " tokens"], Float[np.ndarray, " speaker"]]


@dataclass(frozen=True, kw_only=True)
class SemanticTokenizerStage(CtcStage):
    """Trains the speech tokenizer and the speaker encoder. It needs transcripts, not timestamps.

    Attributes:
        model: The architecture.
        row_tokens: The length of a row in speech tokens, at 25 tokens/s.
        augmentation: The augmentation of the training utterances.
        mel_folder: A folder in which to store the mel frames once, for hosts whose cores cannot
            decode audio fast enough.
    """

    name: str = "tokenizer"
    model: SemanticConfig = SemanticConfig()
    row_tokens: int = 750
    mel_folder: str | None = None

    frozen_afterwards = True

    def starting_point(self, run: Run) -> ModelFolder:
        return ModelFolder({"semantic_tokenizer": self.model})

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        dtype = compute_dtype(self.training.precision)
        objective = SemanticObjective(SemanticTokenizer(self.model, dtype))
        weights = {"mel": 5.0, "contrast": 0.2, "code_perplexity": 0.0}
        return Learner(objective.init, objective, weights, work=CtcBatch.work, couples_rows=True)

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        data, stored = run.data(self), bool(self.mel_folder)
        splits = (self._with_mels(data) if stored else data).training_splits
        sources = CtcSampler.of(splits, self.row_tokens, self.augmentation, stored)
        rows = sources["train"]
        say(f"{self.name}: {len(rows.usable)} of {len(rows.split)} utterances have text and fit")
        return self.drawn(run, sources, lambda source, key: source.batch(self.rows, key, share))

    def input_seconds(self, run: Run) -> float:
        return CtcSampler.seconds(self.rows, self.row_tokens, bool(self.mel_folder))

    def _with_mels(self, data: DataSet) -> DataSet:
        """Returns the data set with stored mel frames, which other runs on these data reuse."""
        out = locate(str(self.mel_folder)) / data.fingerprint[:16]
        if hosts.on_leader(lambda: is_finished(out)):
            return DataSet(out)
        job = Encoding(
            data,
            copies=1,
            views=lambda split, index: [(split.labels[index], centred_clip(split, index).mel)],
            columns=lambda group: [magnitude_columns(mel) for _, mel in group],
        )
        return run_parts(job, out, f"{self.name}: mel frames", None, Hosts())


@dataclass(frozen=True, kw_only=True)
class TokensStage(EncodingStage):
    """Stores each utterance's speech tokens, speaker embedding and log-mel frames.

    Attributes:
        tokenizer: The stage whose tokenizer computes them.
        outside: In place of `tokenizer`, a folder with a file `<utterance id>.npz` for each
            utterance, which has the arrays `tokens` and `speaker`.
        views: The number of augmented copies of each training utterance.
        augmentation: Their augmentation. Validation utterances are stored as they are.
        keep_mel: Whether to store the log-mel frames, which only a `FlowStage` needs.
        jobs: The number of threads on each host. The default is one for each core.
    """

    name: str = "tokens"
    tokenizer: str | None = "tokenizer"
    outside: str = ""
    augmentation: Augmentation = Augmentation()
    keep_mel: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.tokenizer) == bool(self.outside):
            raise UserError("takes either `tokenizer` or `outside`")
        if self.outside and (self.views, self.augmentation) != (1, Augmentation()):
            raise UserError("tokens made elsewhere cannot be augmented")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.tokenizer,) if self.tokenizer else ()

    def outside_inputs(self) -> dict[str, str]:
        return path_fingerprints([self.outside], r".*\.npz")

    def check(self, run: Run) -> None:
        if self.views > 1 and self.augmentation == Augmentation():
            raise UserError(f"{self.name}.views has no effect without an augmentation")
        super().check(run)
        self.tokenizer_model(run)

    def sample(self, run: Run) -> Sample:
        return super().sample(run).augmented(self.augmentation)

    def tokenizer_model(self, run: Run) -> ModelFolder:
        """Returns the model that computes the tokens. It is empty for external tokens."""
        model = run.model(self.tokenizer) if self.tokenizer else ModelFolder({})
        if self.tokenizer and "semantic_tokenizer" not in model.parts:
            raise UserError(f"{self.name}: '{self.tokenizer}' has no semantic tokenizer")
        return model

    def sizes(self, run: Run) -> tuple[int, int]:
        """Returns the number of speech codes, and the size of a speaker embedding."""
        config = self.tokenizer_model(run).parts.get("semantic_tokenizer")
        return (config.codes, config.speaker.features) if config else (_CODES, _FEATURES)

    def run(self, run: Run) -> None:
        code = _encoder(self.tokenizer_model(run)) if self.tokenizer else self._read_outside

        def columns(group: list[View]) -> list[dict[str, bytes]]:
            mels = (mel if self.keep_mel else None for _, mel in group)
            return [token_columns(*x, mel) for x, mel in zip(code(group), mels, strict=True)]

        self.encode(run, self._views, columns)

    def _views(self, split: Split, index: int, seed: int) -> Iterator[View]:
        clip, rng = centred_clip(split, index), np.random.default_rng([seed, index])
        augments = split.name == "train" and self.augmentation != Augmentation()
        for view in (
            (self.augmentation(clip, rng) for _ in range(self.views)) if augments else [clip]
        ):
            mel = np.pad(compress(view.mel), ((0, -len(view.mel) % MELS_PER_TOKEN), (0, 0)))
            yield replace(split.labels[index], samples=len(mel) * HOP, words=view.words), mel

    def _read_outside(self, views: list[View]) -> list[Coded]:
        folder = Path(self.outside)
        return [_read_npz(folder, label.id, len(mel) // MELS_PER_TOKEN) for label, mel in views]


def _read_npz(folder: Path, identifier: str, count: int) -> Coded:
    path = folder / f"{identifier.lstrip('/')}.npz"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            tokens, speaker = arrays["tokens"].ravel(), arrays["speaker"].ravel()
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        cause = first_line(error)
        raise UserError(f"{path}: needs the arrays `tokens` and `speaker` ({cause})") from None
    if not len(tokens) or abs(len(tokens) - count) > _SLACK_TOKENS:
        raise UserError(f"{path}: has {len(tokens)} tokens; at 25 a second the audio needs {count}")
    if tokens.dtype.kind not in "iu" or not 0 <= tokens.min() <= tokens.max() < _CODES:
        raise UserError(f"{path}: tokens must be integers in 0..{_CODES - 1}")
    if speaker.dtype.kind != "f" or len(speaker) != _FEATURES or not np.isfinite(speaker).all():
        raise UserError(f"{path}: speaker must be {_FEATURES} finite floats")
    return np.pad(tokens, (0, _SLACK_TOKENS), "edge")[:count], speaker


def _encoder(model: ModelFolder) -> Callable[[list[View]], list[Coded]]:
    """Returns a function that tokenizes clips in buckets. Each power of 2 compiles once."""
    tokenizer = SemanticTokenizer(model.parts["semantic_tokenizer"])
    params = on_device(model.params["semantic_tokenizer"])
    apply = jax.jit(lambda params, log_mel: tokenizer.with_params(params)(log_mel))

    def run(batch: np.ndarray) -> Iterator[Coded]:
        return zip(*jax.device_get(apply(params, batch)), strict=True)

    def encode(views: list[View]) -> list[Coded]:
        coded = in_buckets(run, [mel for _, mel in views], token_bucket, BATCH_MELS)
        counts = (len(mel) // MELS_PER_TOKEN for _, mel in views)
        return [(tokens[:n], speaker) for (tokens, speaker), n in zip(coded, counts, strict=True)]

    return encode


def tokens_stage(run: Run, name: str) -> TokensStage:
    """Returns the stage of this name, which must be a `TokensStage`."""
    if not isinstance(stage := run.experiment[name], TokensStage):
        raise UserError(f"the stage '{name}' makes no speech tokens")
    return stage
