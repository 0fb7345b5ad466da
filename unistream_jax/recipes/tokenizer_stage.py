"""Trains the text tokenizer and the spectral speech tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import grain
import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.mel import MEL_BINS, MELS_PER_FRAME
from unistream_jax.audio.timebase import Samples
from unistream_jax.data.augment import Augmentation
from unistream_jax.data.mel_batches import LabelledMels, MelRows
from unistream_jax.data.share import Share
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.layers.precision import compute_dtype
from unistream_jax.models.speech_tokenizers.spectral import SpectralConfig, principal_components
from unistream_jax.models.speech_tokenizers.spectral_objective import (
    SpectralObjective,
    TokenizerBatch,
)
from unistream_jax.recipes.experiment import DataStage, Run, TrainingStage
from unistream_jax.schema import require_positive
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.train import hosts
from unistream_jax.train.loop import Feed, train
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder

_FRAMES_FOR_PRINCIPAL_COMPONENTS = 12_000


@dataclass(frozen=True, kw_only=True)
class TokenizerStage(DataStage, TrainingStage):
    name: str = "tokenizer"
    model: SpectralConfig = SpectralConfig()
    text_tokens: int = 1024  # At most; a small corpus needs fewer.
    vae_rows: int = 8  # Per step, over all devices.
    semantic_rows: int = 16
    row_frames: int = 24
    vae_augmentation: Augmentation = Augmentation(delay=True)
    semantic_augmentation: Augmentation = Augmentation(delay=True)
    loss_weights: dict[str, float] = field(default_factory=lambda: {"mel": 5.0, "kl": 0.05})
    output = "model"

    def __post_init__(self) -> None:
        require_positive(self, "vae_rows", "semantic_rows", "row_frames", "text_tokens")

    @property
    def batch_rows(self) -> dict[str, int]:
        return {"vae_rows": self.vae_rows, "semantic_rows": self.semantic_rows}

    def with_more_rows(self, factor: int) -> Self:
        vae_rows, semantic_rows = factor * self.vae_rows, factor * self.semantic_rows
        return replace(self, vae_rows=vae_rows, semantic_rows=semantic_rows)

    def run(self, run: Run) -> None:
        data, seed = run.data(self), run.seed(self.name)
        words = [word.text for label in data["train"].sample_labels() for word in label.words or ()]
        text = TextTokenizer.train(words, self.text_tokens)
        rows, rng = MelRows(data["train"], text, self.row_frames), np.random.default_rng(seed)
        count = _FRAMES_FOR_PRINCIPAL_COMPONENTS // self.row_frames + 1
        sample = np.stack([rows.plain(self.vae_augmentation, rng) for _ in range(count)])
        # From one host, since another CPU might give an eigenvector the other sign.
        start = hosts.from_leader({"speech_tokenizer": principal_components(sample)})
        trainer, tokenizer = self._trainer(run, text, start, None), self.model.module()

        augmentations = self.vae_augmentation, self.semantic_augmentation
        batches = grain.MapDataset.range(2**31).map(
            lambda step: self._batch(rows, *augmentations, trainer.share, (seed, step))
        )
        validation = []
        if "validation" in data.splits:
            held_out, plain = MelRows(data["validation"], text, self.row_frames), Augmentation()
            validation = [
                self._batch(held_out, plain, plain, trainer.share, (seed, n))
                for n in range(self.validation_batches)
            ]

        @jax.jit
        def resynthesize(params: PyTree) -> jax.Array:
            latents, _ = apply_streaming(tokenizer, "acoustic_mean", params, {}, sample[:1])
            return apply_streaming(tokenizer, "decode", params, {}, latents)[0].audio[0]

        def previews(params: PyTree) -> dict[str, Samples]:
            return {"resynthesis": np.asarray(resynthesize(params["speech_tokenizer"]))}

        state = train(trainer, Feed(batches, validation, previews), run.folder(self.name))
        weights = hosts.gather({"speech_tokenizer": state.params["speech_tokenizer"]})
        folder = ModelFolder(ModelConfig(self.model), weights, text)
        hosts.on_leader(lambda: folder.save(run.output(self.name)))

    def outline(self, run: Run) -> ModelFolder:
        return ModelFolder.outline(ModelConfig(self.model), TextTokenizer.of_size(self.text_tokens))

    def rehearsal(self, run: Run, devices: Sequence[jax.Device] | int) -> tuple[Trainer, PyTree]:
        mels = np.zeros((self.vae_rows, self.row_frames * MELS_PER_FRAME, MEL_BINS), np.float32)
        labelled = LabelledMels.empty(self.semantic_rows, self.row_frames)
        batch = TokenizerBatch(mels, np.zeros(self.vae_rows, np.int32), labelled)
        return self._trainer(run, self.outline(run).text, {}, devices), batch

    def _trainer(
        self,
        run: Run,
        text: TextTokenizer,
        start: PyTree,
        devices: Sequence[jax.Device] | int | None,
    ) -> Trainer:
        dtype = compute_dtype(self.training.precision)
        objective = SpectralObjective(self.model.module(), text.size + 1, dtype)
        learner = Learner(
            objective.init,
            objective,
            self.loss_weights | {"speaking_errors": 0.0},
            warm_start=start,
            frozen=lambda name: "/principal/" in name,
            work=TokenizerBatch.work,
        )
        return Trainer(
            learner, self.training, run.experiment.parallelism, run.seed(self.name), devices
        )

    def _batch(
        self,
        rows: MelRows,
        light: Augmentation,
        hard: Augmentation,
        share: Share,
        key: tuple[int, int],
    ) -> TokenizerBatch:
        def rng(part: int, row: int) -> np.random.Generator:
            return np.random.default_rng([*key, part, row])  # The same on whichever host reads it.

        own = share.of(self.vae_rows)
        plain = np.stack([rows.plain(light, rng(1, row)) for row in own])
        labelled = [rows.labelled(hard, rng(2, row)) for row in share.of(self.semantic_rows)]
        stacked = LabelledMels(*map(np.stack, zip(*labelled, strict=True)))
        return TokenizerBatch(plain, np.array(own, np.int32), stacked)
