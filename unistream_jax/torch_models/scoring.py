"""Models that score speech: speaker embeddings for similarity, and UTMOS22 for quality."""

import functools
import hashlib
import importlib.resources
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError, first_line, import_extra
from unistream_jax.hub_client import hub_client
from unistream_jax.torch_models.loading import (
    RATE,
    architectures,
    model_input,
    on_best_device,
    pretrained,
)

_NAME = "wavlm-large-ecapa"
_FILE = "bezzam/wavlm_large_finetune_seed_tts_eval", "wavlm_large_finetune.pth"
_SHA256 = "51f07e3b94d9e0262a6a675ef5a087be3dd09e8c62e9d886827f44f82fe7f94b"
_BACKBONE = "feature_extract.model."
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


class SpeakerModel(Protocol):
    """A speaker encoder. Its embeddings are unit vectors, so a dot product is their cosine."""

    name: str

    def embed(self, samples: Samples) -> Float[np.ndarray, " speaker"]: ...


def open_speaker_model(name: str) -> SpeakerModel:
    """Loads `wavlm-large-ecapa`, `resemblyzer`, or a WavLM x-vector model by hub id or folder."""
    if name == SeedSimilarity.name:
        return SeedSimilarity()
    if name == Resemblyzer.name:
        return Resemblyzer()
    if "WavLMForXVector" not in architectures(name):
        raise UserError(f"{name}: is no WavLM speaker model, such as microsoft/wavlm-base-plus-sv")
    return WavLM(name)


class Resemblyzer:
    """The speaker encoder that comes with the `resemblyzer` package."""

    name = "resemblyzer"

    def __init__(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It imports deprecated parts of SciPy and setuptools.
            self._library = import_extra("resemblyzer", "judges", "Speaker similarity")
        torch = import_extra("torch", "judges", self.name)
        # PyTorch no longer reads this old format in its safe mode. The file is part of the
        # installed package, and so is trusted as far as that package's code.
        bundled = importlib.resources.files(self._library) / "pretrained.pt"
        with bundled.open("rb") as old, tempfile.NamedTemporaryFile() as new:
            state = torch.load(old, map_location="cpu", weights_only=False)["model_state"]
            torch.save({"model_state": state}, new.name)
            load = functools.partial(
                self._library.VoiceEncoder, verbose=False, weights_fpath=new.name
            )
            self._encoder = on_best_device(torch, self.name, load)

    def embed(self, samples: Samples) -> Float[np.ndarray, " 256"]:
        audio = resample(normalize_loudness(samples), SAMPLE_RATE, self._library.sampling_rate)
        with warnings.catch_warnings(category=RuntimeWarning, action="ignore"):  # On silence.
            return self._encoder.embed_utterance(self._library.preprocess_wav(audio))


class WavLM:
    """A WavLM speaker verification model from transformers."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._model = pretrained("WavLMForXVector", name)
        self._features = pretrained("Wav2Vec2FeatureExtractor", name)

    def embed(self, samples: Samples) -> Float[np.ndarray, " speaker"]:
        """Embeds the first 30 s, since attention costs the square of the length."""
        audio = model_input(samples, min_seconds=0.5, max_seconds=30)
        values = self._features(audio, sampling_rate=RATE, return_tensors="pt").input_values
        vector = self._model(values.to(self._model.device)).embeddings[0].cpu().numpy()
        return vector / np.linalg.norm(vector)


class SeedSimilarity:
    """Seed-TTS-eval's speaker model: WavLM-Large, fine-tuned under an ECAPA-TDNN head.

    The weights are Microsoft's (UniSpeech, CC BY-SA 3.0), and exist only as a PyTorch file. It is
    read with `weights_only`, and only if it has the published hash.
    """

    name = _NAME

    def __init__(self, weights: dict[str, Any] | None = None, **sizes: int) -> None:
        torch, transformers = (import_extra(x, "judges", _NAME) for x in ("torch", "transformers"))
        self._torch, self._layers = torch, torch.nn.functional
        weights = weights or _download(torch)
        backbone = {n.removeprefix(_BACKBONE): x for n, x in weights.items() if _BACKBONE in n}
        for pattern, replacement in _RENAMES.items():
            backbone = {re.sub(pattern, replacement, name): x for name, x in backbone.items()}
        config = transformers.WavLMConfig(
            **_LARGE | {"intermediate_size": 4096} | sizes,
            feat_extract_norm="layer",
            do_stable_layer_norm=True,
        )
        self._backbone = on_best_device(torch, _NAME, transformers.WavLMModel(config).eval().to)
        self._backbone.load_state_dict(backbone)
        device = self._backbone.device
        self._head = {name: x.to(device) for name, x in weights.items() if _BACKBONE not in name}

    def embed(self, samples: Samples) -> Float[np.ndarray, " speaker"]:
        """Embeds the first minute."""
        torch, layers = self._torch, self._layers
        audio = torch.tensor(model_input(samples))
        with torch.inference_mode():
            audio = layers.layer_norm(audio, audio.shape)[None].to(self._backbone.device)
            output = self._backbone(audio, output_hidden_states=True)
            states = torch.stack([*output.hidden_states[:-1], output.last_hidden_state])
            mixed = torch.einsum("l,lbtw->bwt", self._head["feature_weight"].softmax(0), states)
            x, stages = self._unit("layer1", layers.instance_norm(mixed)), []
            for dilation in (2, 3, 4):
                stages.append(x := x + self._block(f"layer{dilation}", x, dilation))
            x = self._conv("conv", torch.cat(stages, 1)).relu()
            logits = self._conv("pooling.linear2", self._conv("pooling.linear1", x).tanh())
            probs = logits.softmax(2)
            mean = (probs * x).sum(2, keepdim=True)
            std = ((probs * x * x).sum(2, keepdim=True) - mean**2).clamp(min=1e-9).sqrt()
            vector = self._conv("linear", self._norm("bn", torch.cat([mean, std], 1)))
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
        raise UserError(f"{_NAME}: cannot be loaded ({first_line(error)})") from None
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != _SHA256:
            raise UserError(f"{_NAME}: {path} is not the published file")
    return torch.load(path, map_location="cpu", weights_only=True)["model"]


class Utmos:
    name = "utmos"

    def __init__(self) -> None:
        self._torch = import_extra("torch", "judges", self.name)
        library = import_extra("utmos_pytorch", "judges", self.name)
        try:
            self._device, self._model = on_best_device(
                self._torch,
                self.name,
                lambda device: (device, library.UTMOSScoreTorch(device=device)),
            )
        except Exception as error:  # Offline, refused or out of disk: each has its own type.
            raise UserError(f"{self.name}: cannot be loaded ({first_line(error)})") from None

    def rate(self, samples: Samples) -> float:
        """Scores the first minute. Clips are not batched, since padding would shift the score."""
        audio = self._torch.tensor(model_input(samples), device=self._device)
        return float(self._model.score(audio[None])[0])
