"""FlashTTS's part of `unistream check`."""

from collections.abc import Iterator
from dataclasses import replace

from unistream_jax.check import FP32_ERROR, Check, Size, random_model, streaming_tts_error
from unistream_jax.flashtts.batches import TrackLayout
from unistream_jax.flashtts.config import DefaultSpeaker, ModelConfig
from unistream_jax.flashtts.model import MtpHeadsConfig, TrackModelConfig
from unistream_jax.flashtts.presets import PRESETS
from unistream_jax.flashtts.session import FlashTts


def checks(size: Size) -> Iterator[Check]:
    """Yields a check that the audio does not depend on how the text arrives."""
    yield Check("FlashTTS, streaming against offline", _streaming_error, FP32_ERROR)


def _streaming_error() -> float:
    preset, layout = PRESETS["toy"], TrackLayout(codes=81, speaker_features=4)
    config = ModelConfig(
        TrackModelConfig(preset.backbone, layout, vocabulary=280),
        replace(preset.token_to_mel, codes=81, speaker_features=4, distilled=True),
        DefaultSpeaker((1.0, 0.0, 0.0, 0.0)),
        MtpHeadsConfig(2, preset.backbone.width, preset.backbone.hidden),
    )
    return streaming_tts_error(FlashTts(random_model(config)), None)
