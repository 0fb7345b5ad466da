"""Seed-TTS-eval's speaker model: WavLM-Large, fine-tuned under an ECAPA-TDNN head.

The weights are Microsoft's (UniSpeech, CC BY-SA 3.0), and exist only as a PyTorch file. It is read
with `weights_only`, and only if it has the published hash.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError, first_line, import_extra
from unistream_jax.hub_client import hub_client
from unistream_jax.torch_models.device import on_best_device

NAME = "wavlm-large-ecapa"
_FILE = "bezzam/wavlm_large_finetune_seed_tts_eval", "wavlm_large_finetune.pth"
_SHA256 = "51f07e3b94d9e0262a6a675ef5a087be3dd09e8c62e9d886827f44f82fe7f94b"
_RATE, _BACKBONE = 16_000, "feature_extract.model."
_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
_RENAMES = {  # To transformers' names.
    r"(conv_layers\.\d+)\.0\.": r"\1.conv.",
    r"(conv_layers\.\d+)\.2\.1\.": r"\1.layer_norm.",
    r"^layer_norm": "feature_projection.layer_norm",
    r"^post_extract_proj": "feature_projection.projection",
    r"pos_conv\.0\.weight_g": "pos_conv.0.parametrizations.weight.original0",
    r"pos_conv\.0\.weight_v": "pos_conv.0.parametrizations.weight.original1",
    r"pos_conv\.0": "pos_conv_embed.conv",
    r"self_attn_layer_norm": "layer_norm",
    r"self_attn\.": "attention.",
    r"grep_linear": "gru_rel_pos_linear",
    r"grep_a": "gru_rel_pos_const",
    r"relative_attention_bias": "rel_attn_embed",
    r"fc1": "feed_forward.intermediate_dense",
    r"fc2": "feed_forward.output_dense",
    r"^mask_emb": "masked_spec_embed",
}


class SeedSimilarity:
    name = NAME

    def __init__(self, weights: dict[str, Any] | None = None, **sizes: int) -> None:
        torch, transformers = (import_extra(x, "judges", NAME) for x in ("torch", "transformers"))
        self._torch, self._layers = torch, torch.nn.functional
        weights = weights or _download(torch)
        backbone = {n.removeprefix(_BACKBONE): x for n, x in weights.items() if _BACKBONE in n}
        for pattern, ours in _RENAMES.items():
            backbone = {re.sub(pattern, ours, name): x for name, x in backbone.items()}
        config = transformers.WavLMConfig(
            **_LARGE | {"intermediate_size": 4096} | sizes,
            feat_extract_norm="layer",
            do_stable_layer_norm=True,
        )
        self._backbone = on_best_device(torch, NAME, transformers.WavLMModel(config).eval().to)
        self._backbone.load_state_dict(backbone)
        device = self._backbone.device
        self._head = {name: x.to(device) for name, x in weights.items() if _BACKBONE not in name}

    def embed(self, samples: Samples) -> Float[np.ndarray, " speaker"]:
        """A unit vector, of the first minute."""
        torch, layers = self._torch, self._layers
        audio = resample(samples, SAMPLE_RATE, _RATE)[: 60 * _RATE]
        audio = torch.tensor(np.pad(audio, (0, max(0, _RATE // 10 - len(audio)))))
        with torch.inference_mode():
            audio = layers.layer_norm(audio, audio.shape)[None].to(self._backbone.device)
            output = self._backbone(audio, output_hidden_states=True)
            states = torch.stack([*output.hidden_states[:-1], output.last_hidden_state])
            mixed = torch.einsum("l,lbtw->bwt", self._head["feature_weight"].softmax(0), states)
            x, stages = self._unit("layer1", layers.instance_norm(mixed)), []
            for dilation in (2, 3, 4):
                stages.append(x := x + self._block(f"layer{dilation}", x, dilation))
            x = self._conv("conv", torch.cat(stages, 1)).relu()
            shares = self._conv("pooling.linear2", self._conv("pooling.linear1", x).tanh()).softmax(
                2
            )
            mean = (shares * x).sum(2, keepdim=True)
            spread = ((shares * x * x).sum(2, keepdim=True) - mean**2).clamp(min=1e-9).sqrt()
            vector = self._conv("linear", self._norm("bn", torch.cat([mean, spread], 1)))
        return layers.normalize(vector.flatten(), dim=0).cpu().numpy()

    def _block(self, name: str, x: Any, dilation: int) -> Any:
        """Seven of eight channel groups pass a chain of convolutions; a gate scales the result."""
        *groups, rest = self._unit(f"{name}.Conv1dReluBn1", x).chunk(8, 1)
        chain, prefix = [0], f"{name}.Res2Conv1dReluBn"
        for n, group in enumerate(groups):
            mixed = self._conv(f"{prefix}.convs.{n}", chain[-1] + group, dilation)
            chain.append(self._norm(f"{prefix}.bns.{n}", mixed.relu()))
        x = self._unit(f"{name}.Conv1dReluBn2", self._torch.cat([*chain[1:], rest], 1))
        squeezed = self._conv(f"{name}.SE_Connect.linear1", x.mean(2, keepdim=True)).relu()
        return x * self._conv(f"{name}.SE_Connect.linear2", squeezed).sigmoid()

    def _unit(self, name: str, x: Any) -> Any:
        return self._norm(f"{name}.bn", self._conv(f"{name}.conv", x).relu())

    def _conv(self, name: str, x: Any, dilation: int = 1) -> Any:
        kernel = self._torch.atleast_3d(self._head[f"{name}.weight"])
        bias = self._head[f"{name}.bias"]
        return self._layers.conv1d(x, kernel, bias, padding="same", dilation=dilation)

    def _norm(self, name: str, x: Any) -> Any:
        parts = ("running_mean", "running_var", "weight", "bias")
        return self._layers.batch_norm(x, *(self._head[f"{name}.{part}"] for part in parts))


def _download(torch: Any) -> dict[str, Any]:
    try:
        path = Path(hub_client().hf_hub_download(*_FILE))
    except Exception as error:  # Offline, refused or out of disk: each has its own type.
        raise UserError(f"{NAME}: cannot be loaded ({first_line(error)})") from None
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != _SHA256:
            raise UserError(f"{NAME}: {path} is not the published file")
    return torch.load(path, map_location="cpu", weights_only=True)["model"]
