"""The stage that encodes a data set's latents."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.mel import HOP, MELS_PER_FRAME
from unistream_jax.audio.timebase import FRAME_SAMPLES, Samples
from unistream_jax.batching import once_each
from unistream_jax.corpus.parts import View
from unistream_jax.data.augment import Augmentation, Retiming, TimedClip, non_speech_samples
from unistream_jax.data.labels import Label
from unistream_jax.data.rejections import Sample
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.recipes.corpus_stages import EncodingStage
from unistream_jax.recipes.experiment import Run
from unistream_jax.speech.batch_encoder import BatchEncoder
from unistream_jax.speech.semantic_encoder import ClipProjector, SemanticEncoderConfig
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM
from unistream_jax.unistream.feed import encode_latents
from unistream_jax.weights.model_folder import ModelFolder

_MOST_SHARED_VIEWS = 8  # This bounds the memory of a group of views.


class Clip(NamedTuple):
    """What the encoders read of an utterance or of its augmented copy.

    Attributes:
        inputs: The speech tokenizer's input: mel magnitudes or samples, of whole frames.
        samples: A semantic encoder's input: the audio before any augmentation.
        retiming: How the augmentation moved the speech in time.
    """

    inputs: np.ndarray
    samples: Samples
    retiming: Retiming = Retiming()


class LatentsEncoder:
    """Encodes clips as a model's sessions do: for ASR, with its semantic encoder if it has one.

    Attributes:
        tokenizer: Runs the speech tokenizer.
        semantic: The semantic encoder that it runs, if any.
        silence: The number of frames that it adds to each clip, for that encoder's lookahead.
    """

    def __init__(self, model: ModelFolder, for_asr: bool) -> None:
        weights = model.params.get("speech_tokenizer", {})
        self.tokenizer, self.silence = BatchEncoder(model.parts["speech_tokenizer"], weights), 0
        self.semantic = model.parts.get("semantic_encoder") if for_asr else None
        if self.semantic:
            self._project = ClipProjector(self.semantic, model.params["semantic_encoder"])
            self.silence = self.semantic.lookahead_frames

    def __call__(self, clips: Sequence[Clip]) -> list[Float[np.ndarray, "frames features"]]:
        """Returns each frame's acoustic latent, followed by its semantic feature."""
        if not self.semantic:
            return self.tokenizer([clip.inputs for clip in clips])
        steps = self.silence * (MELS_PER_FRAME if self.tokenizer.reads_mel else FRAME_SAMPLES)
        inputs = (clip.inputs for clip in clips)
        padded = [np.concatenate([x, np.zeros((steps, *x.shape[1:]), x.dtype)]) for x in inputs]
        # The network is most of the work, so an utterance's copies share one run of it.
        projected = once_each(self._project, [clip.samples for clip in clips])
        results = [latents.copy() for latents in self.tokenizer(padded)]
        for clip, own, latents in zip(clips, projected, results, strict=True):
            latents[:, ACOUSTIC_DIM:] = self.semantic.features(own, len(latents), *clip.retiming)
        return results

    def lengthened(self, label: Label) -> Label:
        """Returns a clip's label with the added silence."""
        if not self.silence:
            return label
        return replace(label, samples=(label.frames + self.silence) * FRAME_SAMPLES)


@dataclass(frozen=True, kw_only=True)
class LatentsStage(EncodingStage):
    """Encodes a data set with a frozen speech tokenizer, and stores the latents.

    Attributes:
        tokenizer: The stage whose speech tokenizer encodes the audio.
        normalize_loudness: Whether each utterance is brought to one loudness. TTS needs this.
            ASR must do without, since a stream's loudness is unknown until it ends. Its latents
            also take their semantic features from the semantic encoder, if the model has one.
        views: The number of augmented copies of each training utterance.
        augmentation: The augmentation of those copies. Validation data gets `snap_words` alone. A
            semantic encoder reads the original audio, and its features follow the new timing.
        jobs: The number of threads on each host. The default is one for each core.
    """

    tokenizer: str = "tokenizer"
    normalize_loudness: bool
    augmentation: Augmentation | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.tokenizer,)

    def semantic_encoder(self, run: Run) -> SemanticEncoderConfig | None:
        """Returns the pretrained encoder that gives its semantic features, if one does."""
        parts = run.model(self.tokenizer).parts
        return None if self.normalize_loudness else parts.get("semantic_encoder")

    def check(self, run: Run) -> None:
        if self.views > 1 and self.augmentation is None:
            raise UserError(f"{self.name}.views has no effect without an augmentation")
        super().check(run)
        if (tokenizer := run.model(self.tokenizer).parts.get("speech_tokenizer")) is None:
            raise UserError(f"{self.name}: '{self.tokenizer}' has no speech tokenizer")
        others = replace(self.augmentation or Augmentation(), gain_db=0.0)
        if others != Augmentation() and not getattr(tokenizer, "on_mel", False):
            raise UserError(f"{self.name}: of the augmentations, only gain_db works on waveforms")
        if (others.splices or others.snap_words) and self.semantic_encoder(run):
            raise UserError(
                f"{self.name}: a semantic encoder's features cannot be cut between words; "
                "turn off the augmentation's reorder, pause, drop_words and snap_words"
            )

    def sample(self, run: Run) -> Sample:
        return super().sample(run).augmented(self.augmentation or Augmentation())

    def run(self, run: Run) -> None:
        encoder = LatentsEncoder(run.model(self.tokenizer), for_asr=not self.normalize_loudness)

        def columns(group: list[View]) -> list[dict[str, bytes]]:
            return [{"latents": encode_latents(x)} for x in encoder([clip for _, clip in group])]

        shared = min(self.views, _MOST_SHARED_VIEWS) if self.semantic_encoder(run) else 1
        self.encode(run, functools.partial(self._views, encoder), columns, shared)

    def _views(
        self, encoder: LatentsEncoder, split: Split, index: int, seed: int
    ) -> Iterator[View]:
        label, samples = split.labels[index], split.audio(index)
        samples = normalize_loudness(samples) if self.normalize_loudness else samples
        inputs, rng = encoder.tokenizer.inputs(samples), np.random.default_rng([seed, index])
        augmentation, views = self.augmentation, self.views
        if split.name != "train":
            snaps = augmentation and augmentation.snap_words
            augmentation, views = Augmentation(snap_words=True) if snaps else None, 1
        if augmentation is None:
            yield encoder.lengthened(label), Clip(inputs, samples)
        elif encoder.tokenizer.reads_mel:
            for _ in range(views):
                original = TimedClip(inputs, label.words)
                (mel, words), timing = augmentation.with_retiming(original, rng)
                copy = replace(label, samples=len(mel) * HOP, words=words)
                clip = Clip(mel, samples, timing or Retiming())
                if encoder.semantic and not timing:  # The speech is gone.
                    clip = Clip(mel, non_speech_samples(copy.samples, rng))
                yield encoder.lengthened(copy), clip
        else:
            for decibels in augmentation.gain_db * rng.uniform(-1, 1, views):
                louder = inputs * np.float32(10 ** (decibels / 20))
                louder /= max(1, np.abs(louder).max())
                yield encoder.lengthened(label), Clip(louder, samples)
