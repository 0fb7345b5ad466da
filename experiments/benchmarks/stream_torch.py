"""The peer of stream.py: transformers' VibeVoice, eager or compiled."""

import time
from typing import Any

import numpy as np
import torch
import transformers

_PROMPT_TOKENS, _WARM_UP = 32, 3


class Peer:
    def __init__(self, checkpoint: str, variant: str) -> None:
        mode, precision = variant.split("-")
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.dtype = getattr(torch, precision)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        loader = transformers.VibeVoiceForConditionalGeneration
        self.model = loader.from_pretrained(checkpoint, dtype=self.dtype).to(self.device).eval()
        torch.set_grad_enabled(False)
        self.options: dict[str, Any] = {}
        if mode == "compiled":
            parts = self.model.model
            if self.device == "cuda":  # With a static cache, `generate` compiles the backbone.
                self.options["cache_implementation"] = "static"
                parts.diffusion_head.compile(mode="reduce-overhead")
            else:  # Region by region, so that like layers compile once.
                for region in (parts.diffusion_head, *(x.mlp for x in parts.language_model.layers)):
                    region.compile(dynamic=False)

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def frame_ms(self, steps: int, frames: int) -> float:
        """Times transformers' own generation loop, kept from stopping."""
        config, times = self.model.config, []

        def go_on(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(self.now())
            scores[:, config.audio_token_id] = scores.max() + 1
            return scores

        tokens = torch.tensor(
            [[*range(_PROMPT_TOKENS), config.audio_bos_token_id]], device=self.device
        )
        self.model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=_WARM_UP + frames,
            num_diffusion_steps=steps,
            guidance_scale=3.0,
            logits_processor=[go_on],
            **self.options,
        )
        return 1000 * float(np.median(np.diff(times[_WARM_UP:])))

    def chunk_ms(self, samples: np.ndarray, tokens: int, chunks: int) -> float:
        """Times the work of streaming ASR on transformers' modules, since it has no such loop."""
        parts = self.model.model
        audio = torch.tensor(samples)[None, None].to(self.device, self.dtype)
        embed, cache, times = parts.language_model.embed_tokens, transformers.DynamicCache(), []
        acoustic = semantic = None
        for _ in range(_WARM_UP - 1 + chunks):
            started = self.now()
            pasts = [x and x.padding_cache for x in (acoustic, semantic)]
            acoustic = parts.audio_tower.encode(audio, pasts[0], use_cache=True, sample=False)
            semantic = parts.semantic_tokenizer_encoder(audio, pasts[1], use_cache=True)
            frames = parts.multi_modal_projector(acoustic.latents) + parts.semantic_connector(
                semantic.latents
            )
            special_tokens = embed(torch.arange(3, device=self.device))[None]
            inputs = torch.cat([special_tokens[:, :2], frames, special_tokens[:, 2:]], dim=1)
            for _ in range(1 + tokens):
                hidden = parts.language_model(
                    inputs_embeds=inputs, past_key_values=cache
                ).last_hidden_state
                inputs = embed(self.model.lm_head(hidden[:, -1:]).argmax(-1))
            times.append(self.now() - started)
        return 1000 * float(np.median(times[_WARM_UP - 1 :]))
