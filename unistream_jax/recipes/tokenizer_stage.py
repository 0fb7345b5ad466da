"""Trains the text tokenizer and the spectral speech tokenizer."""

from dataclasses import dataclass, field

import grain
import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.timebase import FRAME_RATE, Samples
from unistream_jax.data.augment import Augmentation
from unistream_jax.data.mel_batches import LabelledMels, MelRows
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.layers.precision import compute_dtype
from unistream_jax.models.speech_tokenizers.spectral import SpectralConfig, principal_components
from unistream_jax.models.speech_tokenizers.spectral_objective import (
    SpectralObjective,
    TokenizerBatch,
)
from unistream_jax.recipes.experiment import DataStage, Run
from unistream_jax.schema import require_positive
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.train.config import Training
from unistream_jax.train.loop import Feed, train
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder

_FRAMES_FOR_PRINCIPAL_COMPONENTS = 12_000


@dataclass(frozen=True, kw_only=True)
class TokenizerStage(DataStage):
    name: str = "tokenizer"
    model: SpectralConfig = SpectralConfig()
    text_tokens: int = 1024  # At most; a small corpus needs fewer.
    training: Training
    vae_rows: int = 8  # Per step, over all devices.
    semantic_rows: int = 16
    row_frames: int = 24
    vae_augmentation: Augmentation = Augmentation(delay=True)
    semantic_augmentation: Augmentation = Augmentation(delay=True)
    validation_batches: int = 4
    loss_weights: dict[str, float] = field(default_factory=lambda: {"mel": 5.0, "kl": 0.05})
    output = "model"

    def __post_init__(self) -> None:
        require_positive(self, "vae_rows", "semantic_rows", "row_frames", "text_tokens")

    def run(self, run: Run) -> None:
        data, seed = run.data(self), run.experiment.seed
        words = [word.text for label in data["train"].labels for word in label.words or ()]
        text = TextTokenizer.train(words, self.text_tokens)
        rows = MelRows(data["train"], text, self.row_frames)
        tokenizer = self.model.module()
        objective = SpectralObjective(
            tokenizer, text.size + 1, compute_dtype(self.training.precision)
        )
        rng = np.random.default_rng(seed)
        count = _FRAMES_FOR_PRINCIPAL_COMPONENTS // self.row_frames + 1
        sample = np.stack([rows.plain(self.vae_augmentation, rng) for _ in range(count)])
        learner = Learner(
            objective.init,
            objective,
            self.loss_weights | {"speaking_errors": 0.0},
            warm_start={"speech_tokenizer": principal_components(sample)},
            frozen=lambda name: "/principal/" in name,
        )

        augmentations = self.vae_augmentation, self.semantic_augmentation
        batches = grain.MapDataset.range(2**31).map(
            lambda step: self._batch(rows, *augmentations, np.random.default_rng([seed, step]))
        )
        validation = []
        if "validation" in data.splits:
            held_out, plain = MelRows(data["validation"], text, self.row_frames), Augmentation()
            validation = [
                self._batch(held_out, plain, plain, rng) for _ in range(self.validation_batches)
            ]

        @jax.jit
        def resynthesize(params: PyTree) -> jax.Array:
            latents, _ = apply_streaming(tokenizer, "acoustic_mean", params, {}, sample[:1])
            return apply_streaming(tokenizer, "decode", params, {}, latents)[0].audio[0]

        def previews(params: PyTree) -> dict[str, Samples]:
            return {"resynthesis": np.asarray(resynthesize(params["speech_tokenizer"]))}

        seconds = (self.vae_rows + self.semantic_rows) * self.row_frames / FRAME_RATE
        feed = Feed(batches, seconds, validation, previews)
        trainer = Trainer(learner, self.training, run.experiment.parallelism, seed)
        params = train(trainer, feed, run.folder(self.name)).params
        weights = {"speech_tokenizer": params["speech_tokenizer"]}
        ModelFolder(ModelConfig(self.model), weights, text).save(run.output(self.name))

    def _batch(
        self, rows: MelRows, light: Augmentation, hard: Augmentation, rng: np.random.Generator
    ) -> TokenizerBatch:
        plain = np.stack([rows.plain(light, rng) for _ in range(self.vae_rows)])
        labelled = [rows.labelled(hard, rng) for _ in range(self.semantic_rows)]
        stacked = LabelledMels(*map(np.stack, zip(*labelled, strict=True)))
        return TokenizerBatch(plain, np.arange(self.vae_rows, dtype=np.int32), stacked)
