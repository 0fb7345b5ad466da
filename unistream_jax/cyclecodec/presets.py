"""CycleCodec's model sizes, and the experiments that train them in two stages."""

from dataclasses import replace
from typing import Literal

from unistream_jax.cyclecodec import paper
from unistream_jax.cyclecodec.batches import SpeakerPerturbation
from unistream_jax.cyclecodec.model import CodecConfig
from unistream_jax.cyclecodec.networks import MelNetworks
from unistream_jax.cyclecodec.stages import CodecStage, ExportStage
from unistream_jax.layers.aggregator import AggregatorConfig
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.recipes.experiment import Experiment
from unistream_jax.train.config import Training, muon

PRESETS = {
    "paper": paper.MODEL,
    "small": CodecConfig(
        MelNetworks(),
        code_width=16,
        aggregator=AggregatorConfig(TransformerConfig(4, 64, 2, 2, 96, unroll=True), pool=8),
        crop_frames=96,
    ),
}
"""The sizes `paper`, on waveforms, and `small`, on log-mel frames."""

Variant = Literal["full", "no_cycle", "large_codebook", "no_contrast"]


def paper_codec(variant: Variant = "full") -> Experiment:
    """Returns the paper's experiment or one of its ablations, with the settings in `paper`."""
    first = CodecStage(
        name="codec", model=paper.MODEL, rows=paper.BATCH_SIZE, training=paper.CODEC_TRAINING
    )
    return two_codec_stages(first, paper.CYCLE_TRAINING, variant)


def small_codec(variant: Variant = "full") -> Experiment:
    """Returns the experiment that trains the small preset on a laptop, or one of its ablations."""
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


def two_codec_stages(first: CodecStage, second: Training, variant: Variant = "full") -> Experiment:
    """Returns an experiment of `first`, a second stage that continues it, and an export.

    Args:
        first: The stage that builds the codec.
        second: The second stage's schedule.
        variant: `full` makes the second stage the cycle. Each ablation includes those before it,
            and takes the second stage's steps with the first one's losses. Stage names differ by
            variant, so that all can share one work folder.
    """
    assert first.model is not None
    if variant in ("large_codebook", "no_contrast"):
        model = replace(first.model, codes=paper.LARGE_CODEBOOK)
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
    export = ExportStage(name="export" if full else f"export_{variant}", model=later.name)
    return Experiment((first, later, export))
