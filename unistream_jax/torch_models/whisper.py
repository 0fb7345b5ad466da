"""Whisper, for ASR and for word timestamps."""

import contextlib
import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.batching import in_groups
from unistream_jax.errors import UserError, import_extra
from unistream_jax.labels.forced_alignment import Attention
from unistream_jax.torch_models.loading import RATE, pretrained

_WINDOW_SECONDS = 30
_BATCH_SIZE, _MAX_TOKENS = 8, 444
_TOKENS_PER_SECOND = 14  # Twice the fastest speech. It bounds a loop.


class Whisper:
    """Decoding is greedy. Audio over 30 s is cut into equal parts."""

    frame_seconds = 0.02
    _seed_tts = False

    def __init__(self, name: str) -> None:
        self._torch, self.name = import_extra("torch", "judges", name), name
        self._model = pretrained("WhisperForConditionalGeneration", name)
        self._processor = pretrained("WhisperProcessor", name)
        self.is_tiny = self._model.config.d_model <= 384
        self.is_multilingual = bool(self._languages)

    def as_in_seed_tts(self) -> Self:
        """Returns a copy that resamples by FFT, reads only 30 s, and does not cut off a loop."""
        model = copy.copy(self)
        model._seed_tts = True
        return model

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str]) -> list[str]:
        """Without a language, Whisper guesses it."""
        parts: dict[str, list[tuple[int, Samples]]] = defaultdict(list)
        for index, (samples, language) in enumerate(zip(clips, languages, strict=True)):
            audio = resample(samples, SAMPLE_RATE, RATE)
            pieces = np.array_split(audio, len(audio) // (_WINDOW_SECONDS * RATE) + 1)
            if self._seed_tts:
                from scipy import signal

                pieces = [signal.resample(samples, max(len(audio), 1))[: _WINDOW_SECONDS * RATE]]
            parts[self._code(language)] += [(index, piece) for piece in pieces]
        texts: list[list[str]] = [[] for _ in clips]
        for code, members in parts.items():
            options = {"task": "transcribe", "language": code or None} if self._languages else {}
            for batch in in_groups(members, lambda _: 1, _BATCH_SIZE):
                limits = [10 + _TOKENS_PER_SECOND * len(piece) // RATE for _, piece in batch]
                limits = [_MAX_TOKENS] * len(batch) if self._seed_tts else limits
                features = self._features([piece for _, piece in batch])
                generated = self._model.generate(features, max_new_tokens=max(limits), **options)
                for (index, _), tokens, limit in zip(batch, generated, limits, strict=True):
                    text = self._processor.decode(tokens[:limit], skip_special_tokens=True)
                    texts[index] += text.split()
        return [" ".join(words) for words in texts]

    def attention(
        self,
        clips: Sequence[Samples],
        transcripts: Sequence[Sequence[str]],
        languages: Sequence[str],
    ) -> Iterator[Attention | None]:
        """Yields the alignment heads' cross-attention under teacher forcing; None beyond 30 s."""
        work = zip(clips, transcripts, languages, strict=True)
        for batch in in_groups(work, lambda _: 1, _BATCH_SIZE):
            audio = [resample(samples, SAMPLE_RATE, RATE) for samples, _, _ in batch]
            with self._torch.inference_mode():
                states = self._model.model.encoder(self._features(audio)).last_hidden_state
            for row, (_, words, language) in enumerate(batch):
                frames = math.ceil(len(audio[row]) / RATE / self.frame_seconds)
                fits = frames <= states.shape[1]
                yield (
                    self._attention(states[row : row + 1], frames, words, language)
                    if fits
                    else None
                )

    def _attention(
        self, states: Any, frames: int, words: Sequence[str], language: str
    ) -> Attention | None:
        settings, tokenizer = self._model.generation_config, self._processor.tokenizer
        if not (heads := getattr(settings, "alignment_heads", None)):
            raise UserError(f"{self.name}: names no alignment heads, so it cannot time words")
        prompt = [settings.decoder_start_token_id, settings.no_timestamps_token_id]
        if self._languages:
            code = self._languages[f"<|{self._code(language) or 'en'}|>"]
            prompt[1:1] = code, settings.task_to_id["transcribe"]
        plain = [word.lower() if word.isupper() and len(word) > 1 else word for word in words]
        pieces = [tokenizer.encode(f" {word}", add_special_tokens=False) for word in plain]
        tokens = [*prompt, *itertools.chain.from_iterable(pieces)]
        if len(tokens) > self._model.config.max_target_positions:
            return None
        decoder, queries = self._model.model.decoder, {}
        with contextlib.ExitStack() as hooks, self._torch.inference_mode():
            attentions = {layer: decoder.layers[layer].encoder_attn for layer, _ in heads}
            for layer, module in attentions.items():  # Fused attention gives no weights itself.
                keep = lambda _, __, output, layer=layer: queries.update({layer: output[0]})  # noqa: E731
                hooks.enter_context(module.q_proj.register_forward_hook(keep))
            inputs = self._torch.tensor([tokens], device=states.device)
            outputs = decoder(input_ids=inputs, encoder_hidden_states=states, use_cache=False)
            logits = self._model.proj_out(outputs.last_hidden_state[0, len(prompt) - 1 : -1])
            given = logits.gather(1, inputs[0, len(prompt) :, None])[:, 0]
            score = float((given - logits.amax(1)).exp().mean())
            keys = {layer: each.k_proj(states[0, :frames]) for layer, each in attentions.items()}
            weights = []
            for layer, head in heads:
                head_dim = attentions[layer].head_dim
                own = slice(head * head_dim, (head + 1) * head_dim)
                scores = queries[layer][len(prompt) - 1 :, own] @ keys[layer][:, own].T
                weights.append((scores * head_dim**-0.5).softmax(-1).cpu().numpy())
        return Attention(np.stack(weights), [len(piece) for piece in pieces], score)

    @property
    def _languages(self) -> dict[str, int]:
        settings = self._model.generation_config
        return settings.lang_to_id if getattr(settings, "is_multilingual", False) else {}

    def _code(self, language: str) -> str:
        code = language.partition("-")[0]
        if code and self._languages and f"<|{code}|>" not in self._languages:
            raise UserError(f"{self.name}: does not know the language '{language}'")
        return code

    def _features(self, audio: Sequence[Samples]) -> Any:
        features = self._processor(list(audio), sampling_rate=RATE, return_tensors="pt")
        return features.input_features.to(self._model.device)
