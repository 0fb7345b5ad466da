"""The peer: CycleCodec's stage 1 in PyTorch, on this project's parameters.

It follows HiFi-GAN's training loop, less its waste: the generator runs once, real and fake audio
share a discriminator pass, and the generator's step takes no discriminator gradients.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from flax.traverse_util import flatten_dict
from torch import Tensor
from torch.nn import functional as F

from unistream_jax.audio.mel import mel_edges, mel_triangles
from unistream_jax.cyclecodec.model import CodecConfig
from unistream_jax.cyclecodec.paper import CODEC_WEIGHTS
from unistream_jax.layers.discriminators import SCALE_LAYERS, WaveformDiscriminators
from unistream_jax.layers.hifigan import resampling_taps
from unistream_jax.losses.adversarial import MEL_SIZES


class Peer:
    """Activations are `[rows, channels, time]`, and kernels are stored as PyTorch wants them."""

    def __init__(
        self, codec: CodecConfig, discriminators: WaveformDiscriminators, params: Any, device: str
    ) -> None:
        self.codec, self.discriminators, self.device = codec, discriminators, device
        self.weights = {}
        for name, value in flatten_dict(params, sep="/").items():
            tensor = torch.tensor(np.asarray(value), device=device)
            if name.endswith("/kernel") and tensor.ndim > 2 and "/aggregator/" not in name:
                ends = (-2, -1) if "Upsample" in name else (-1, -2)
                tensor = tensor.permute(*ends, *range(tensor.ndim - 2)).contiguous()
            self.weights[name] = tensor.requires_grad_(not name.endswith(("usage", "vector")))
        areas = 2 / (mel_edges()[2:] - mel_edges()[:-2])
        self.filters = {
            window: torch.tensor(mel_triangles(window) * areas, dtype=torch.float32, device=device)
            for window, _ in MEL_SIZES.values()
        }

    def side(self, prefix: str) -> list[Tensor]:
        return [
            x for name, x in self.weights.items() if name.startswith(prefix) and x.requires_grad
        ]

    def normed(self, name: str, outputs: int = 0) -> tuple[Tensor, Tensor]:
        kernel, bias = self.weights[f"{name}/kernel"], self.weights[f"{name}/bias"]
        if (vector := self.weights.get(f"{name}/singular_vector")) is not None:
            return kernel / (vector @ kernel.flatten(1)).norm(), bias
        shape = [-1 if axis == outputs else 1 for axis in range(kernel.ndim)]
        return torch._weight_norm(kernel, self.weights[f"{name}/scale"].view(shape), outputs), bias

    def conv(self, name: str, x: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
        kernel, bias = self.normed(name)
        span = (kernel.shape[2] - 1) * dilation + 1 - stride + -x.shape[2] % stride
        x = F.pad(x, (0, 1)) if span % 2 else x
        return F.conv1d(x, kernel, bias, stride, span // 2, dilation, x.shape[1] // kernel.shape[1])

    def linear(self, name: str, x: Tensor, layer: Any = ...) -> Tensor:
        y = x @ self.weights[f"{name}/kernel"][layer]
        return y + self.weights[f"{name}/bias"][layer] if f"{name}/bias" in self.weights else y

    def block(self, name: str, x: Tensor) -> Tensor:
        for n, dilation in enumerate(self.codec.networks.dilations):
            y = self.conv(f"{name}/Conv_{2 * n}", F.leaky_relu(x, 0.1), 1, dilation)
            x = x + self.conv(f"{name}/Conv_{2 * n + 1}", F.leaky_relu(y, 0.1))
        return x

    def encode(self, audio: Tensor, stages: int) -> tuple[Tensor, Tensor]:
        """Uses PyTorch's GroupNorm over the crop, which equals ours for up to 26 frames."""
        name, count = "cyclecodec/encoder", len(self.codec.networks.block_taps)
        x = self.conv(f"{name}/stem", audio[:, None])
        for stage, stride in enumerate(self.codec.networks.strides[::-1][:stages]):
            x, total = self.conv(f"{name}/Conv_{stage}", F.leaky_relu(x, 0.1), stride), 0
            for n in range(stage * count, (stage + 1) * count):
                norm = (self.weights[f"{name}/LocalGroupNorm_{n}/{p}"] for p in ("scale", "bias"))
                total = total + self.block(f"{name}/ResidualBlock_{n}", x)
                total = F.group_norm(total, max(1, x.shape[1] // 16), *norm, 1e-6)
            x = total / count
            if stage == 1:
                features = x.unflatten(2, (self.codec.crop_frames, -1)).mean(3).mT
        return x, self.aggregate(features)

    def aggregate(self, frames: Tensor) -> Tensor:
        name, config = "cyclecodec/aggregator", self.codec.aggregator
        layers, queries = f"{name}/transformer/layers", self.weights[f"{name}/queries"]
        x = torch.cat([queries.expand(len(frames), -1, -1), self.linear(f"{name}/stem", frames)], 1)

        def norm(name: str, layer: Any = ...) -> Tensor:
            return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}/scale"][layer], 1e-6)

        for n in range(config.transformer.layers):
            y = norm(f"{layers}/input_layernorm", n)
            heads = (self.linear(f"{layers}/{part}_proj", y, n) for part in "qkv")
            heads = (h.unflatten(2, (config.transformer.heads, -1)).transpose(1, 2) for h in heads)
            attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = x + self.linear(f"{layers}/o_proj", attended, n)
            y = norm(f"{layers}/post_attention_layernorm", n)
            gate, up = (self.linear(f"{layers}/mlp/{part}_proj", y, n) for part in ("gate", "up"))
            x = x + self.linear(f"{layers}/mlp/down_proj", F.silu(gate) * up, n)
        gathered = norm(f"{name}/transformer/norm")[:, : config.queries].flatten(1)
        return F.leaky_relu(self.linear(f"{name}/head", gathered), 0.1).float()

    def decode(self, x: Tensor, speaker: Tensor) -> Tensor:
        name, count = "cyclecodec/decoder", len(self.codec.networks.block_taps)
        x = self.conv(f"{name}/stem", x)
        for stage, stride in enumerate(self.codec.networks.strides):
            weights = self.normed(f"{name}/Upsample_{stage}", 1)
            padding = (resampling_taps(stride) - stride) // 2
            x = F.conv_transpose1d(F.leaky_relu(x, 0.1), *weights, stride, padding)
            blocks = range(stage * count, (stage + 1) * count)
            x = sum(self.block(f"{name}/ResidualBlock_{n}", x) for n in blocks) / count
            if stage == 1:
                x = x + self.linear(f"{name}/speaker", speaker)[..., None]
        return torch.tanh(self.conv(f"{name}/head", F.leaky_relu(x, 0.1)).float())[:, 0]

    def generate(
        self, audio: Tensor, other: Tensor, speakers: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        x, speaker = self.encode(audio, stages=len(self.codec.networks.strides))
        with torch.no_grad():
            second = self.encode(other, stages=2)[1]
        content = self.conv("cyclecodec/encoder/head", F.leaky_relu(x, 0.01)).mT.float()
        codebook = self.weights["cyclecodec/quantizer/codebook"]
        chosen = codebook[(content @ codebook.T - 0.5 * codebook.square().sum(1)).argmax(-1)]
        others = ~torch.eye(len(audio), dtype=torch.bool, device=self.device)
        scores = (F.normalize(speaker) @ F.normalize(speaker).T / 0.1).masked_fill(~others, -1e4)
        same = (speakers[:, None] == speakers) & others
        terms = {
            "vq": F.mse_loss(chosen, content.detach())
            + 0.25 * F.mse_loss(content, chosen.detach()),
            "consistency": 1 - F.cosine_similarity(speaker, second).mean(),
            "contrast": -((scores.log_softmax(1) * same).sum(1) / same.sum(1)).mean(),
        }
        return self.decode((content + (chosen - content).detach()).mT, speaker), terms

    def stft(self, audio: Tensor, window: int, hop: int) -> Tensor:
        padded = F.pad(audio.float(), [(window - hop) // 2] * 2, "reflect")
        taper = torch.hann_window(window, device=self.device)
        spectra = torch.stft(padded, window, hop, window=taper, center=False, return_complex=True)
        return torch.view_as_real(spectra).permute(0, 3, 2, 1)

    def discriminate(self, audio: Tensor) -> list[list[Tensor]]:
        results, pooled = [], audio[:, None]

        def stack(
            x: Tensor, layers: list[Callable[[Tensor], Tensor]], slope: float = 0.1
        ) -> list[Tensor]:
            outputs = [x := F.leaky_relu(layer(x), slope) for layer in layers[:-1]]
            return [*outputs, layers[-1](x)]

        def convs(name: str, strides: list[int]) -> list[Callable[[Tensor], Tensor]]:
            return [
                lambda x, n=n, s=s: self.conv(f"discriminators/{name}/Conv_{n}", x, s)
                for n, s in enumerate([*strides, 1])
            ]

        def spectrum_conv(name: str, x: Tensor, stride: int, dilation: int) -> Tensor:
            kernel, bias = self.normed(f"discriminators/{name}")
            padding = dilation, kernel.shape[3] // 2
            return F.conv2d(x, kernel, bias, (1, stride), padding, (dilation, 1))

        for period in self.discriminators.periods:
            padded = F.pad(audio, (0, -audio.shape[1] % period), "reflect")
            phases = padded.unflatten(1, (-1, period)).mT.flatten(0, 1)[:, None]
            results.append(stack(phases, convs(f"period_{period}", [3, 3, 3, 3, 1])))
        for scale in range(self.discriminators.scales):
            pooled = F.avg_pool1d(pooled, 4, 2, 2) if scale else pooled
            results.append(stack(pooled, convs(f"scale_{scale}", [x[2] for x in SCALE_LAYERS])))
        for window in self.discriminators.windows:
            layers = [
                lambda x, name=f"stft_{window}/SpectrumConv_{n}", s=s: spectrum_conv(name, x, *s)
                for n, s in enumerate([(1, 1), (2, 1), (2, 2), (2, 4), (1, 1), (1, 1)])
            ]
            spectra = self.stft(audio, window, window // 4) * (3 * window / 8) ** -0.5
            results.append(stack(spectra, layers, 0.2))
        return results

    def discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        halves = (
            layers[-1].float().chunk(2) for layers in self.discriminate(torch.cat([real, fake]))
        )
        return sum((1 - a).square().mean() + b.square().mean() for a, b in halves)

    def generator_terms(self, real: Tensor, fake: Tensor) -> dict[str, Tensor]:
        def mel(audio: Tensor, window: int, hop: int) -> Tensor:
            magnitudes = (self.stft(audio, window, hop).square().sum(1) + 1e-9).sqrt()
            return (magnitudes @ self.filters[window]).float().clamp(min=1e-5).log()

        with torch.no_grad():
            on_real = self.discriminate(real)
        on_fake = self.discriminate(fake)
        pairs = zip(sum(on_real, []), sum(on_fake, []), strict=True)  # noqa: RUF017
        return {
            name: F.l1_loss(mel(fake, *size), mel(real, *size)) for name, size in MEL_SIZES.items()
        } | {
            "adversarial": sum((1 - layers[-1].float()).square().mean() for layers in on_fake),
            "feature_matching": sum(F.l1_loss(a, b) for a, b in pairs),
        }


def prepare(
    codec: CodecConfig,
    discriminators: WaveformDiscriminators,
    params: Any,
    batch: Any,
    compiled: bool,
) -> Callable[[], dict[str, float]]:
    """Returns a function that takes one step, and returns its loss terms."""
    cuda = torch.cuda.is_available()
    torch.backends.cudnn.benchmark = True
    peer = Peer(codec, discriminators, params, "cuda" if cuda else "cpu")
    generator_params, discriminator_params = peer.side("cyclecodec/"), peer.side("discriminators/")
    generator_optimizer, discriminator_optimizer = (
        torch.optim.Adam(p, 2e-4, (0.5, 0.9), fused=True)
        for p in (generator_params, discriminator_params)
    )
    real, other, speakers = (torch.tensor(x, device=peer.device) for x in batch[:3])
    real, other = real.flatten(1), other.flatten(1)
    parts = peer.generate, peer.discriminator_loss, peer.generator_terms
    generate, discriminator_loss, generator_terms = map(torch.compile, parts) if compiled else parts

    def step() -> dict[str, float]:
        with torch.autocast(peer.device, torch.bfloat16, enabled=cuda):
            fake, terms = generate(real, other, speakers)
            loss = discriminator_loss(real, fake.detach())
        loss.backward()
        discriminator_optimizer.step()
        discriminator_optimizer.zero_grad()
        for tensor in discriminator_params:
            tensor.requires_grad_(False)
        with torch.autocast(peer.device, torch.bfloat16, enabled=cuda):
            terms |= generator_terms(real, fake)
        sum(CODEC_WEIGHTS.get(name, 1) * term for name, term in terms.items()).backward()
        generator_optimizer.step()
        generator_optimizer.zero_grad()
        for tensor in discriminator_params:
            tensor.requires_grad_(True)
        return {name: x.item() for name, x in (terms | {"discriminators/loss": loss}).items()}

    return step
