"""A loaded model, from which sessions start."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE, Samples
from unistream_jax.errors import UserError
from unistream_jax.layers.execution import on_device
from unistream_jax.losses.mean_flow import MAX_STEPS
from unistream_jax.serving.arguments import Audio, audio_source, of_type, whole_clip
from unistream_jax.serving.inference_params import (
    Precision,
    activation_dtype,
    inference_params,
    inference_table,
)
from unistream_jax.serving.pool import RecognizedWord, StreamResult
from unistream_jax.serving.tts import TtsModel, warming_up
from unistream_jax.speech.spectral import SpectralTokenizer
from unistream_jax.speech.tokenizer import SpeechTokenizer, resynthesize
from unistream_jax.unistream.asr_session import AsrPool, AsrSession, AsrStep
from unistream_jax.unistream.layouts import Vocabulary
from unistream_jax.unistream.model import Sampling, UniStream
from unistream_jax.unistream.student import MeanFlowHead
from unistream_jax.unistream.tts_session import Prompts, TtsPool
from unistream_jax.unistream.tts_step import TtsStep
from unistream_jax.weights.model_folder import ModelFolder


class StreamingModel(TtsModel):
    """A lone session is a pool of one. Pools share the weights, the code and the voice prompts."""

    def __init__(
        self, folder: ModelFolder, name: str = "this model", precision: Precision = "auto"
    ) -> None:
        self.config, self.text, self.name = folder.config, folder.text, name
        if self.config.unistream is None or self.config.speech_tokenizer is None:
            parts = " and ".join(f"a {part.replace('_', ' ')}" for part in self.config.networks)
            part = "a text model" if self.config.language_model else parts
            raise UserError(f"{name}: holds {part} alone, not a Uni-Stream model")
        self.sampling = self.config.sampling
        self._network = UniStream(self.config.unistream, activation_dtype(precision))
        self._tokenizer: SpeechTokenizer = self.config.speech_tokenizer.module()
        network, self._params = dict(folder.params["unistream"]), {}
        if self.config.mean_flow_head:
            del network["diffusion_head"]
            self._params["mean_flow_head"] = inference_params(
                folder.params["mean_flow_head"], precision
            )
        self._params["unistream"] = inference_params(network, precision)
        if self.config.asr:
            head = self._network.with_params(self._params["unistream"]).text_head.weights
            self._params["text_head"] = inference_table(head, precision)
        on_mel = isinstance(self._tokenizer, SpectralTokenizer)
        own: Precision = "float32" if on_mel else precision  # That tokenizer is small.
        self._params["speech_tokenizer"] = inference_params(folder.params["speech_tokenizer"], own)
        if self.config.vocoder and on_mel:
            self._tokenizer = self._tokenizer.clone(vocoder_config=self.config.vocoder)
            self._params["speech_tokenizer"]["vocoder"] = on_device(folder.params["vocoder"])

    def listeners(self, slots: int) -> AsrPool:
        """A pool in which up to `slots` streams of speech recognition run as one batch."""
        if self.config.asr is None:
            raise UserError(f"{self.name}: was not trained to transcribe")
        step = AsrStep(self._network, self._tokenizer, self.config.asr, self.text.size)
        return AsrPool(step, self._params, self.text, slots)

    def speakers(self, slots: int, sampling: Sampling | None = None) -> TtsPool:
        """A pool in which up to `slots` streams of speech run as one batch."""
        sampling = of_type(sampling or self.sampling, Sampling, "sampling")
        if self.config.mean_flow_head and (
            sampling.branch_weights != self.config.sampling.branch_weights
            or sampling.steps > MAX_STEPS
        ):
            raise UserError(
                f"{self.name}: has its guidance built in, and takes at most {MAX_STEPS} steps"
            )
        # A branch without weight is not run. The first one also decides when to stop.
        weighed = tuple(n for n, weight in enumerate(sampling.branch_weights) if weight or not n)
        step = (
            self._tts_step
            if self.config.mean_flow_head
            else replace(self._tts_step, guidance=weighed)
        )
        return TtsPool(step, self._params, self.prompts, sampling, slots)

    def listen(self) -> AsrSession:
        """Starts a stream of speech recognition."""
        return self.listeners(1).listen()

    def transcribe(
        self, samples: ArrayLike | Audio, rate: int | None = None
    ) -> list[RecognizedWord]:
        """A whole clip through one session. Without `rate`, it is a file or a pair."""
        audio: Any = samples if rate is None else (samples, rate)
        session = self.listen()
        if isinstance(source := audio_source(audio, "audio"), tuple):
            return session.feed(*source) + session.close()
        from unistream_jax.audio.files import stream_audio  # Late: arrays need no decoder.

        early = [word for x in stream_audio(source) for word in session.feed(x, SAMPLE_RATE)]
        return early + session.close()

    def transcribe_all(
        self, streams: Iterable[Iterable[Samples]], slots: int
    ) -> Iterator[StreamResult[RecognizedWord]]:
        """A stream is 24 kHz audio, whole or in blocks. One that fails has its error."""
        pool = self.listeners(slots)
        return pool.serve(
            (pool.listen, zip([x] if hasattr(x, "shape") else x, itertools.repeat(SAMPLE_RATE)))
            for x in streams
        )

    def resynthesize(self, samples: ArrayLike, rate: int) -> Samples:
        """Through the speech tokenizer and back, with no transformer in between."""
        if not getattr(self.config.speech_tokenizer, "decoder", True):
            raise UserError(f"{self.name}: its speech tokenizer has no decoder")
        clip = resample(*whole_clip(samples, rate))
        return resynthesize(self._tokenizer, self._params["speech_tokenizer"], clip)

    def warm_up(self, slots: int = 1) -> None:
        """Compiles every step for pools of this size now, so that no stream waits for that."""
        with warming_up():
            if self.config.asr:
                first_block = np.zeros(self.config.asr.frames_due(0) * FRAME_SAMPLES, np.float32)
                list(self.transcribe_all([[first_block]], slots))
            if self.config.tts:
                list(self.synthesize_all([self.warm_up_request()], slots))

    def forget_voices(self) -> None:
        self.prompts.forget_voices()

    @functools.cached_property
    def prompts(self) -> Prompts:
        vocab = Vocabulary(self._network.config.special_tokens, self.text)
        return Prompts(self._tts_step, self._params, vocab)

    @property
    def _tts_step(self) -> TtsStep:
        if self.config.tts is None:
            raise UserError(f"{self.name}: was not trained to speak")
        student = self.config.mean_flow_head and MeanFlowHead(self.config.mean_flow_head.head)
        return TtsStep(self._network, self._tokenizer, self.config.tts, student or None, (0,))
