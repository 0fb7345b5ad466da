"""The stages that train and export CycleCodec."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.cyclecodec.batches import SpeakerPerturbation
from unistream_jax.cyclecodec.model import CodecConfig, CycleCodec
from unistream_jax.cyclecodec.objective import CodecObjective
from unistream_jax.cyclecodec.session import Codec
from unistream_jax.data.rejections import DataRequirement
from unistream_jax.data.share import Share
from unistream_jax.data.speaker_crops import SpeakerCrops, SpeakerSampler
from unistream_jax.errors import UserError
from unistream_jax.layers.discriminators import MelDiscriminator, WaveformDiscriminators
from unistream_jax.layers.execution import compute_dtype
from unistream_jax.losses.gan import GanLosses
from unistream_jax.recipes.experiment import DataStage, Run
from unistream_jax.recipes.export_stage import ExportStage
from unistream_jax.recipes.model_stage import ModelStage
from unistream_jax.schema import require_range
from unistream_jax.train.feed import Feed
from unistream_jax.train.state import Learner
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder


def codec_learner(objective: CodecObjective, start: PyTree) -> Learner:
    return Learner(
        objective.init,
        objective,
        objective.loss_weights,
        start,
        frozen=objective.frozen,
        work=SpeakerCrops.work,
    )


_PREVIEW_SAMPLES = 3 * SAMPLE_RATE


@dataclass(frozen=True, kw_only=True)
class CodecStage(DataStage, ModelStage):
    """Builds `model`, or goes on from the stage `start`. With `cycle`, only the decoder learns."""

    model: CodecConfig | None = None
    discriminators: WaveformDiscriminators | MelDiscriminator | None = None  # Or full size.
    start: str | None = None
    cycle: bool = False
    # Aids for a small corpus, which the paper lacks. The first two need log-mel frames.
    disguise: SpeakerPerturbation | None = None  # Of what the content encoder hears.
    new_voices: SpeakerPerturbation | None = None  # Of a speaker, for one batch.
    # Mixed into a crop's speaker vector, which then cannot describe that crop alone.
    other_crop_share: float = 0.0
    rows: int = 20

    adversarial = True

    def __post_init__(self) -> None:
        require_range(self, 0, 0.9, "other_crop_share")
        if self.rows < 4 or self.rows % 2:
            raise UserError(f"rows must be even and at least 4, for two speakers; not {self.rows}")
        if bool(self.model) == bool(self.start) or (self.start and self.discriminators):
            raise UserError("takes either `start`, or `model` and perhaps `discriminators`")
        if self.cycle and not self.start:
            raise UserError("the cycle freezes the encoder, so it needs a trained `start`")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.start,) if self.start else ()

    def data_requirements(self, run: Run) -> list[DataRequirement]:
        """A crop fits any utterance, so none is rejected."""
        if len((split := run.data(self)["train"]).speakers) < 2:
            raise UserError(f"{split.folder}: telling voices apart needs two speakers")
        return []

    def starting_point(self, run: Run) -> ModelFolder:
        if self.start:
            start = run.model(self.start)
        else:
            usual = MelDiscriminator if self.model and self.model.on_mel else WaveformDiscriminators
            config = ModelConfig(
                cyclecodec=self.model, discriminators=self.discriminators or usual()
            )
            start = ModelFolder(config, {})
        codec, discriminators = start.config.cyclecodec, start.config.discriminators
        if not (codec and discriminators):
            raise UserError(f"{self.name}: '{self.start}' holds no codec with its discriminators")
        if discriminators.kind != codec.networks.kind:
            raise UserError(
                f"{self.name}: needs discriminators of the kind '{codec.networks.kind}'"
            )
        if (self.disguise or self.new_voices) and not codec.on_mel:
            raise UserError(f"{self.name}: `disguise` and `new_voices` work on log-mel frames only")
        return start

    def learner(self, run: Run, start: ModelFolder) -> Learner:
        config, dtype = start.config, compute_dtype(self.training.precision)
        assert config.cyclecodec and config.discriminators
        objective = CodecObjective(
            CycleCodec(config.cyclecodec, dtype),
            GanLosses(config.discriminators, dtype),
            self.cycle,
            self.other_crop_share,
        )
        return codec_learner(objective, start.params)

    def feed(self, run: Run, start: ModelFolder, share: Share = Share()) -> Feed:
        splits, codec = run.data(self).training_splits, start.config.cyclecodec
        assert codec is not None
        disguises = {
            "train": (self.disguise, self.new_voices),
            "validation": (self.disguise and SpeakerPerturbation(), None),
        }
        samplers = {
            name: SpeakerSampler(split, codec.crop_frames, codec.on_mel, *disguises[name])
            for name, split in splits.items()
            if len(split.speakers)
        }
        heard = splits.get("validation", splits["train"])

        def previews(params: PyTree) -> dict[str, Samples]:
            model = Codec(replace(start, params=params))
            source, voice = (
                model.encode((heard.audio(index)[:_PREVIEW_SAMPLES], SAMPLE_RATE))
                for index in (0, len(heard) - 1)
            )
            converted = source.with_speaker(voice.speaker)
            return {"resynthesis": model.decode(source), "conversion": model.decode(converted)}

        rows = self.rows  # Or a worker process would have to import this stage's models.
        feed = self.drawn(run, samplers, lambda sampler, key: sampler.batch(rows, key, share))
        return replace(feed, previews=previews)

    def input_seconds(self, run: Run) -> float:
        codec = self.model or run.model(str(self.start)).config.cyclecodec
        return SpeakerSampler.seconds(self.rows, bool(codec and codec.on_mel))

    def blank_batch(self, start: ModelFolder) -> SpeakerCrops:
        codec = start.config.cyclecodec
        assert codec is not None
        speech = np.zeros((self.rows, codec.crop_frames, codec.frame_values), np.float32)
        speakers = np.arange(self.rows, dtype=np.int32) // 2
        return SpeakerCrops(speech, speech, speakers, speech if self.disguise else None)


@dataclass(frozen=True, kw_only=True)
class CodecExportStage(ExportStage):
    model: str = "cycle"
    output = "cyclecodec"
