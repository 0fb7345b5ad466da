"""CycleCodec's two stages, and the paper's cumulative ablations."""

from dataclasses import replace
from typing import Literal

from unistream_jax.cyclecodec.batches import SpeakerPerturbation
from unistream_jax.cyclecodec.presets import PRESETS
from unistream_jax.cyclecodec.stages import CodecExportStage, CodecStage
from unistream_jax.recipes.experiment import Experiment
from unistream_jax.train.config import Training, gan_training, muon

Variant = Literal["full", "no_cycle", "large_codebook", "no_contrast"]
_LARGE_CODEBOOK = 1024
_LIBRITTS_EPOCH_STEPS = 17_700  # 354,780 utterances, 20 at a time.


def paper_codec(variant: Variant = "full") -> Experiment:
    """The paper gives no step counts; these are 30 epochs and 5."""

    def training(epochs: int, learning_rate: float) -> Training:
        chosen = gan_training(epochs * _LIBRITTS_EPOCH_STEPS, learning_rate, _LIBRITTS_EPOCH_STEPS)
        return replace(chosen, validate_every=5000, checkpoint_every=2000)

    first = CodecStage(name="codec", model=PRESETS["paper"], training=training(30, 2e-4))
    return two_codec_stages(first, training(5, 1e-4), variant)


def small_codec(variant: Variant = "full") -> Experiment:
    first = CodecStage(
        name="codec",
        model=PRESETS["small"],
        rows=16,
        disguise=SpeakerPerturbation(formant_semitones=2.5, colour_db=2),
        new_voices=SpeakerPerturbation(formant_semitones=1, colour_db=2),
        other_crop_share=0.35,
        training=replace(muon(6500, 5e-3), validate_every=1000),
    )
    return two_codec_stages(first, muon(800, 1e-3), variant)


def two_codec_stages(first: CodecStage, second: Training, variant: Variant) -> Experiment:
    """Each ablation includes those before it, and takes stage 2's steps with stage 1's losses.

    Stage names differ by variant, so that all can share one work folder.
    """
    assert first.model is not None
    if variant in ("large_codebook", "no_contrast"):
        model = replace(first.model, codes=_LARGE_CODEBOOK)
        first = replace(first, name=f"{first.name}_{variant}", model=model)
    if variant == "no_contrast":
        first = replace(first, loss_weights=first.loss_weights | {"contrast": 0.0})
    full = variant == "full"
    later = replace(
        first,
        name="cycle" if full else variant,
        start=first.name,
        model=None,
        discriminators=None,
        cycle=full,
        training=second,
    )
    export = CodecExportStage(name="export" if full else f"export_{variant}", model=later.name)
    return Experiment((first, later, export))
