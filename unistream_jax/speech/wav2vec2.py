"""The wav2vec2 family, XLS-R and MMS included, as a frozen network.

`encode` takes the next chunk of a stream. A whole clip is one chunk with no past and no lookahead.
Its steps are jitted one by one, so a new length compiles one layer and not all of them.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.errors import UserError
from unistream_jax.labels.forced_alignment import Alphabet
from unistream_jax.layers.attention import AttentionMask, attend
from unistream_jax.layers.dense import InferenceKernel
from unistream_jax.layers.execution import compute_dtype, cpu_compiler_options, cpu_has
from unistream_jax.layers.inference_params import Precision, activation_dtype, inference_params
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive, require_range

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
RATE, HOP, OVERLAP = 16_000, 320, 80  # A frame reads `HOP + OVERLAP` samples.
FRAME_SECONDS = HOP / RATE
KERNELS, STRIDES = (10, 3, 3, 3, 3, 2, 2), (5, 2, 2, 2, 2, 2, 2)
# Models are trained on single utterances, and mishear speech whose context is mostly a pause.
ENDPOINT_FRAMES = 75
_MEMORY_SAMPLES = 10 * RATE  # The time constant of a stream's normalization statistics.
_PIECE_FRAMES, _LONG_FRAMES = 48, 192
_EPS, _WAVEFORM_EPS = 1e-5, 1e-7

Frames = Float[Array, "batch frames width"]
Moments = Float[Array, "batch 3 channels"]  # Counts, sums and sums of squares.
Cache = Float[Array, "batch heads context head_dim"]


@register_part("wav2vec2")
@dataclass(frozen=True)
class Wav2Vec2Config:
    """A wav2vec2 network. The defaults are those of the base size, without a CTC head.

    Attributes:
        layers: The number of transformer layers.
        width: The size of the residual stream.
        heads: The number of attention heads.
        hidden: The inner size of each feed-forward layer (`mlp_dim`).
        conv_width: The number of channels in the convolutional feature encoder.
        conv_bias: Whether its convolutions have biases.
        conv_norm: `group` normalizes its first layer over time, and `layer` each over channels.
        pre_norm: Whether layer norms precede the residual branches, as in XLS-R and MMS.
        position_kernel: The kernel size of the positional convolution.
        position_groups: The number of its groups.
        adapter_width: The inner size of MMS's language adapters, or 0 for none.
        norm_eps: The epsilon of the transformer's layer norms.
        normalize: Whether the waveform is brought to mean 0 and variance 1.
        symbols: The CTC head's symbols by index. An encoder without a head has none.
        blank: The index of the blank.
        separator: The index of the symbol between words.
    """

    layers: int = 12
    width: int = 768
    heads: int = 12
    hidden: int = 3072
    conv_width: int = 512
    conv_bias: bool = False
    conv_norm: Literal["group", "layer"] = "group"
    pre_norm: bool = False
    position_kernel: int = 128
    position_groups: int = 16
    adapter_width: int = 0
    norm_eps: float = 1e-5
    normalize: bool = True
    symbols: tuple[str, ...] = ()
    blank: int = 0
    separator: int = 0

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "hidden", "conv_width", "norm_eps")
        require_positive(self, "position_kernel", "position_groups")
        require_range(self, 0, max(len(self.symbols) - 1, 0), "blank", "separator")
        if self.width % self.heads or self.width % self.position_groups:
            raise UserError("width must be a multiple of heads and of position_groups")

    @property
    def alphabet(self) -> Alphabet:
        """The CTC head's symbols, for decoding and forced alignment."""
        return Alphabet(self.symbols, self.blank, self.separator)

    def truncated(self, layers: int | None) -> Self:
        """Returns its first `layers` layers without the CTC head, or all of it for None."""
        if layers is None:
            return self
        if not 1 <= layers <= self.layers:
            raise UserError(f"layers must lie in 1..{self.layers} for this encoder, not {layers}")
        return replace(self, layers=layers, symbols=(), blank=0, separator=0)

    def select(self, params: PyTree) -> PyTree:
        """Returns those weights of a deeper network that this one uses."""
        return {name: params[name] for name in self._shapes()}

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Returns random weights, which serve tests and timings."""
        leaves, tree = jax.tree.flatten_with_path(self._shapes(), lambda x: isinstance(x, tuple))

        @functools.partial(jax.jit, static_argnums=(2, 3))  # Like layers are then traced once.
        def draw(key: PRNGKeyArray, index: int, name: str, shape: tuple[int, ...]) -> Array:
            fan_in = {"kernel": shape[0], "taps": math.prod(shape[1:])}.get(name, 100)
            noise = jax.random.normal(jax.random.fold_in(key, index), shape)
            return (name == "scale") + noise * fan_in**-0.5

        drawn = (draw(key, n, path[-1].key, x) for n, (path, x) in enumerate(leaves))
        return jax.tree.unflatten(tree, drawn)

    def _shapes(self) -> PyTree:
        def dense(inputs: int, outputs: int, bias: bool = True) -> PyTree:
            return {"kernel": (inputs, outputs)} | ({"bias": (outputs,)} if bias else {})

        def norm(size: int) -> PyTree:
            return {"scale": (size,), "bias": (size,)}

        width, channels = self.width, self.conv_width
        front = {"norm": norm(channels), "projection": dense(channels, width)}
        for n, kernel in enumerate(KERNELS):
            front[f"conv_{n}"] = dense(kernel * (channels if n else 1), channels, self.conv_bias)
            if self.conv_norm == "layer" or n == 0:
                front[f"norm_{n}"] = norm(channels)
        layer = {f"{name}_proj": dense(width, width) for name in "qkvo"}
        layer |= {"up": dense(width, self.hidden), "down": dense(self.hidden, width)}
        layer |= {"attention_norm": norm(width), "mlp_norm": norm(width)}
        if inner := self.adapter_width:
            layer |= {"adapter_in": dense(width, inner), "adapter_out": dense(inner, width)}
            layer |= {"adapter_norm": norm(width)}
        taps = (width, width // self.position_groups, self.position_kernel)
        shapes = {"front": front, "position": {"taps": taps, "bias": (width,)}, "norm": norm(width)}
        shapes |= {f"layer_{n}": layer for n in range(self.layers)}
        return shapes | ({"head": dense(width, len(self.symbols))} if self.symbols else {})


@register_part("ctc/chunking")
@dataclass(frozen=True)
class Chunking:
    """How a stream is cut, in frames of 20 ms. As a part, it makes a folder a CTC recognizer.

    Attributes:
        chunk: The number of frames that a step finishes.
        lookahead: The number of later frames that they see. A step computes those and drops them.
        context: The number of earlier frames whose keys and values each layer keeps.
    """

    chunk: int = 27
    lookahead: int = 20
    context: int = 250

    def __post_init__(self) -> None:
        require_range(self, 1, 3000, "chunk")
        require_range(self, 0, 3000, "lookahead", "context")


class State(NamedTuple):
    """A batch of streams' past. All zeros start a stream."""

    moments: Moments  # Of the waveform, and then of each channel of the first convolution.
    features: Frames  # The positional convolution's past, then the lookahead.
    present: Bool[Array, "batch frames"]  # Which frames of the context and the lookahead exist.
    caches: tuple[tuple[Cache, Cache], ...]

    @classmethod
    def empty(cls, config: Wav2Vec2Config, params: PyTree, batch: int, sizes: Chunking) -> Self:
        """Returns the state at the start, on the host. `params` are the inference weights."""
        shape = (batch, config.heads, sizes.context, config.width // config.heads)
        cache = np.zeros(shape, params["position"]["taps"].dtype)
        frames = config.position_kernel // 2 + sizes.lookahead
        empty: list[Any] = [
            np.zeros((batch, 3, 1 + config.conv_width), np.float32),
            np.zeros((batch, frames, config.width), np.float32),
            np.zeros((batch, sizes.context + sizes.lookahead), bool),
            ((cache, cache),) * config.layers,
        ]
        return cls(*empty)

    def forgetting(
        self, context: int, statistics: Bool[Any, " batch"], past: Bool[Any, " batch"]
    ) -> Self:
        """Clears some streams' normalization statistics, and some streams' attention context."""
        is_context = jnp.arange(self.present.shape[1]) < context
        moments = jnp.where(statistics[:, None, None], 0, self.moments)
        return self._replace(moments=moments, present=self.present & ~(is_context & past[:, None]))


class Encoded(NamedTuple):
    """The finished frames. Those that are not `present` lie before the start or after the end."""

    hidden: Frames
    logits: Float[Array, "batch frames symbols"] | None
    present: Bool[Array, "batch frames"]


def inference_weights(config: Wav2Vec2Config, params: PyTree, precision: Precision) -> PyTree:
    """Puts stored weights on the device, in the form that `encode` takes.

    `auto` is bfloat16 on an accelerator and on a CPU with AMX, and float32 elsewhere.
    """
    activation_dtype(precision)  # Refuses an unknown name.
    if precision == "auto" and jax.default_backend() == "cpu":
        precision = "bfloat16" if cpu_has("amx_bf16") else "float32"
    dtype = compute_dtype("auto" if precision == "int8" else precision)
    rest = config.select(params)
    position, groups, shifts = rest.pop("position"), config.position_groups, _shifts(config)
    size = config.width // groups
    taps = np.asarray(position["taps"], dtype).reshape(groups, size, size, -1, shifts)
    taps = taps.transpose(0, 4, 1, 3, 2).reshape(groups, shifts * size, -1)
    position = jax.device_put({"taps": taps, "bias": np.asarray(position["bias"], np.float32)})
    return inference_params(rest, precision) | {"position": position}


def frame_count(samples: Any) -> Any:
    """Returns the number of frames in so many samples, which is below 1 for under 400."""
    return (samples - OVERLAP) // HOP


def encode(
    config: Wav2Vec2Config,
    params: PyTree,
    samples: Float[Any, "batch samples"],
    lengths: Int[Any, " batch"],
    state: State | None = None,
    frames: int | None = None,
) -> tuple[Encoded, State]:
    """Encodes the next chunk of each stream, or whole clips if there is no `state`.

    Args:
        config: The architecture.
        params: The result of `inference_weights`.
        samples: 16 kHz audio of `frames * HOP + OVERLAP` samples. In a stream, the first `OVERLAP`
            repeat the previous chunk's last.
        lengths: How many of each row's samples are not padding.
        state: The streams' past.
        frames: For whole clips, how many frames to compute, if the rest are all padding. The
            convolutions then compile once for all lengths, and on a CPU they skip the padding.

    Returns:
        `frames` frames, which lag the audio by the state's lookahead, and the next state.
    """
    if state is None:
        state = State.empty(config, params, len(samples), Chunking(lookahead=0, context=0))
    frames, ends = (
        frames or frame_count(samples.shape[1]),
        {x: params[x] for x in _ENDS if x in params},
    )
    x, moments = _features(config, params["front"], samples, lengths, state.moments)
    x, present, after = _embed(config, frames, ends, x, lengths, state._replace(caches=()))
    caches = []
    for n, cache in enumerate(state.caches):
        x, cache = _layer(config, frames, params[f"layer_{n}"], x, present, cache)
        caches.append(cache)
    after = after._replace(moments=moments, caches=tuple(caches))
    return _finish(config, frames, ends, x, present), after


_ENDS = ("front", "position", "norm", "head")


def _jit[**P, R](*static: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jits a step, with the CPU's compiler options unless it is nested in another jit."""

    def jitted(step: Callable[P, R]) -> Callable[P, R]:
        @functools.cache  # Late, since an import must not start JAX's back end.
        def variant(nested: bool) -> Callable[P, R]:
            options = {} if nested else cpu_compiler_options()
            return jax.jit(step, static_argnums=static, compiler_options=options)

        @functools.wraps(step)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            on_cpu = jax.default_backend() == "cpu"
            nested = on_cpu and isinstance(jnp.negative(0), jax.core.Tracer)
            return variant(nested)(*arguments, **keywords)

        return call

    return jitted


def _cast(x: Float[Array, "*batch"], dtype: DTypeLike) -> Float[Array, "*batch"]:
    """On a CPU, rounds to bfloat16 by two integer operations, where XLA's cast takes many."""
    if (x.dtype, dtype, jax.default_backend()) != (jnp.float32, jnp.bfloat16, "cpu"):
        return x.astype(dtype)
    return ((x.view(jnp.uint32) + 0x8000) >> 16).astype(jnp.uint16).view(dtype)


def _dense(
    params: PyTree,
    x: Float[Array, "*batch width"],
    parts: Callable[[Array], list[Array]] = lambda x: [x],
) -> Float[Array, "..."]:
    """Applies a dense layer to the `parts` of `x`, side by side.

    The barriers keep XLA from computing `x` again for each of its uses.
    """
    kernel: InferenceKernel = params["kernel"]
    step: Array | float = 1.0
    if kernel.scale is None or jax.default_backend() != "cpu":
        dtype = kernel.rows.dtype if kernel.scale is None else jnp.bfloat16
        inputs = parts(jax.lax.optimization_barrier(_cast(x, dtype)))
    else:  # One 8-bit digit, which is twice as fast as the two that `project` would take.
        x = jax.lax.optimization_barrier(x.astype(jnp.float32))
        peaks = jnp.maximum(x.max(axis=-1), -x.min(axis=-1))[..., None]
        step = jnp.concatenate(parts(peaks), axis=-1).max(axis=-1, keepdims=True) / 127 + 1e-30
        inputs = [jnp.round(part * (1 / step)).astype(jnp.int8) for part in parts(x)]
    x = jnp.concatenate(inputs, axis=-1)
    y = kernel.project(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1) * step
    return y + params["bias"] if "bias" in params else y


def _norm(params: PyTree, x: Float[Array, "*batch width"], eps: float = _EPS) -> Array:
    centered = x - x.mean(axis=-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.mean(centered * centered, axis=-1, keepdims=True) + eps)
    return centered * scale * params["scale"] + params["bias"]


def _gelu(x: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))  # `jax.nn.gelu` takes the slower erfc.


def _taps(n: int, x: Float[Array, "steps width"]) -> list[Float[Array, "_steps _inputs"]]:
    """Returns each step's inputs to convolution `n`. Side by side, they make it one product."""
    (steps, width), kernel, stride = x.shape, KERNELS[n], STRIDES[n]
    count = (steps - kernel) // stride + 1
    first, last = (x[at : at + count * stride].reshape(count, -1) for at in (0, kernel - stride))
    return [first] if kernel == stride else [first, last[:, (2 * stride - kernel) * width :]]


def _in_pieces(
    work: Callable[[Int[Array, ""], Float[Array, " samples"], Int[Array, ""]], Array],
    samples: Float[Array, "batch samples"],
    lengths: Int[Array, " batch"],
) -> Float[Array, "batch pieces _rows _columns"]:
    """Calls `work` with each piece's row, its samples, and the row's length from there on.

    On a CPU the pieces fit in the cache, and those of padding are skipped and give zeros.
    """
    batch, frames = len(samples), math.ceil((samples.shape[1] - OVERLAP) / HOP)
    if jax.default_backend() != "cpu":
        return jax.vmap(work)(jnp.arange(batch), samples, lengths)[:, None]
    count = math.ceil(frames / _PIECE_FRAMES)
    size = math.ceil(frames / count) * HOP
    samples = jnp.pad(samples, ((0, 0), (0, size * count + OVERLAP - samples.shape[1])))

    def piece(place: tuple[Int[Array, ""], Int[Array, ""]]) -> Array:
        row, start = place
        x, left = (
            jax.lax.dynamic_slice(samples, place, (1, size + OVERLAP))[0],
            lengths[row] - start,
        )
        result = jax.eval_shape(work, row, x, left)
        return jax.lax.cond(left > OVERLAP, work, lambda *_: jnp.zeros_like(result), row, x, left)

    rows, pieces = np.divmod(np.arange(batch * count, dtype=np.int32), count)
    results = jax.lax.map(piece, (rows, pieces * size))
    return results.reshape(batch, count, *results.shape[1:])


def _moments(
    rows: Float[Array, "channels taps"],
    samples: Float[Array, "batch samples"],
    lengths: Int[Array, " batch"],
) -> Moments:
    """Returns counts, sums and sums of squares of the waveform, and of its convolution by `rows`.

    The convolution is not run: its moments follow from those of its inputs. These are taken in a
    cosine basis, where the loud low frequencies of speech cannot round the high ones away.
    """
    einsum, taps = functools.partial(jnp.einsum, precision="highest"), KERNELS[0]
    basis = np.cos(np.pi / taps * np.outer(np.arange(taps) + 0.5, np.arange(taps)))
    basis = (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)

    def products(_: Array, piece: Float[Array, " samples"], left: Int[Array, ""]) -> Array:
        x = einsum("ti,ij->jt", jnp.hstack(_taps(0, piece[:, None])), basis)
        stop = jnp.where(left > len(piece), len(piece) - OVERLAP, left - taps + 1)
        x = jnp.pad(x, ((1, 0), (0, 0)), constant_values=1)  # For the count and the sums.
        x = jnp.where(jnp.arange(x.shape[1]) * STRIDES[0] < stop, x, 0)
        return einsum("it,jt->ij", x, x)

    gram, rows = (
        _in_pieces(products, samples, lengths).sum(axis=1),
        einsum("oi,ij->oj", rows, basis),
    )
    sums = einsum("bj,oj->bo", gram[:, 0, 1:], rows)
    squares = einsum("bij,oi,oj->bo", gram[:, 1:, 1:], rows, rows)
    outputs = jnp.stack([jnp.broadcast_to(gram[:, 0, :1], sums.shape), sums, squares], axis=1)
    x = jnp.where(jnp.arange(samples.shape[1]) < lengths[:, None], samples, 0)
    waveform = jnp.stack([lengths, x.sum(axis=1), (x * x).sum(axis=1)], axis=1)
    return jnp.concatenate([waveform[..., None], outputs], axis=-1)


def _first_conv(
    config: Wav2Vec2Config, params: PyTree, moments: Moments
) -> tuple[Float[Array, "batch taps channels"], Float[Array, "batch channels"]]:
    """Returns each row's kernel and bias, with the normalizations over time folded into them."""
    mean, square = (moments[:, n] / jnp.maximum(moments[:, 0], 1) for n in (1, 2))
    variance = jnp.maximum(square - mean * mean, 0)
    offset, power = (mean[:, :1], variance[:, :1] + _WAVEFORM_EPS)
    offset, power = (offset, power) if config.normalize else (0 * offset, jnp.ones_like(power))
    rows, norm = params["conv_0"]["kernel"].rows, params["norm_0"]
    if config.conv_norm == "group":
        gain = norm["scale"] * jax.lax.rsqrt(variance[:, 1:] + _EPS * power)
        bias = norm["bias"] - mean[:, 1:] * gain
    else:
        gain = jax.lax.rsqrt(power)
        bias = params["conv_0"].get("bias", 0) - offset * rows.sum(axis=1) * gain
    return rows.T * gain[:, None], bias


@_jit(0)
def _features(
    config: Wav2Vec2Config,
    params: PyTree,
    samples: Float[Array, "batch samples"],
    lengths: Int[Array, " batch"],
    moments: Moments,
) -> tuple[Frames, Moments]:
    """Runs the convolutions, and returns their output and the updated moments."""
    moments *= jnp.exp(-lengths / _MEMORY_SAMPLES)[:, None, None]
    moments += _moments(params["conv_0"]["kernel"].rows, samples, lengths)
    kernels, biases = _first_conv(config, params, moments)

    def activated(n: int, x: Float[Array, "steps width"]) -> Float[Array, "steps width"]:
        return _gelu(_norm(params[f"norm_{n}"], x) if config.conv_norm == "layer" else x)

    def convolve(row: Int[Array, ""], piece: Float[Array, " samples"], _: Array) -> Array:
        x, kernel = jnp.hstack(_taps(0, piece[:, None])), kernels[row]
        x = sum((x[:, tap, None] * kernel[tap] for tap in range(KERNELS[0])), biases[row])
        for n in range(1, len(KERNELS)):
            x = _dense(params[f"conv_{n}"], activated(n - 1, x), functools.partial(_taps, n))
        return _norm(params["norm"], activated(len(KERNELS) - 1, x), config.norm_eps)

    x = _in_pieces(convolve, samples, lengths)
    return x.reshape(len(samples), -1, config.conv_width), moments


def _shifts(config: Wav2Vec2Config) -> int:
    return math.gcd(config.position_kernel, 8)


def _position(config: Wav2Vec2Config, params: PyTree, x: Frames) -> Frames:
    """Convolves frames that follow half a kernel of their past. It sees zeros after them.

    One product covers every eighth tap for eight shifts at once, and the shifts are then summed.
    That copies an eighth of what windows would, and `lax.conv` is slow with groups on a CPU.
    """
    kernel, shifts, taps = config.position_kernel, _shifts(config), params["taps"]
    batch, frames = len(x), x.shape[1] - kernel // 2
    x = jnp.pad(x.astype(taps.dtype), ((0, 0), (0, (kernel - 1) // 2), (0, 0)))
    x, span = x.reshape(*x.shape[:2], len(taps), -1).transpose(2, 0, 1, 3), frames + shifts - 1
    starts = np.arange(0, kernel, shifts)
    windows = jax.lax.map(lambda n: jax.lax.dynamic_slice_in_dim(x, n, span, axis=2), starts)
    windows = jnp.moveaxis(windows, 0, 3).reshape(len(taps), batch * span, -1)
    y = jnp.einsum("gti,goi->gto", windows, taps, preferred_element_type=jnp.float32)
    y = y.reshape(len(taps), batch, span, shifts, -1)
    total = functools.reduce(jnp.add, (y[:, :, n : n + frames, n] for n in range(shifts)))
    return _gelu(total.transpose(1, 2, 0, 3).reshape(batch, frames, -1) + params["bias"])


@_jit(0, 1)
def _embed(
    config: Wav2Vec2Config,
    frames: int,
    params: PyTree,
    new: Frames,
    lengths: Int[Array, " batch"],
    state: State,
) -> tuple[Frames, Bool[Array, "batch keys"], State]:
    """Returns the transformer's input for the old lookahead and the new frames."""
    new = _dense(params["front"]["projection"], new[:, :frames])
    exist = jnp.arange(frames) < frame_count(lengths)[:, None]
    present = jnp.concatenate([state.present, exist], axis=1)
    features = jnp.concatenate([state.features, jnp.where(exist[..., None], new, 0)], axis=1)
    x = features[:, config.position_kernel // 2 :] + _position(config, params["position"], features)
    x = x if config.pre_norm else _norm(params["norm"], x, config.norm_eps)
    return x, present, state._replace(features=features[:, frames:], present=present[:, frames:])


def _attention(
    queries: Float[Array, "batch heads frames head_dim"],
    keys: Float[Array, "batch heads keys head_dim"],
    values: Float[Array, "batch heads keys head_dim"],
    present: Bool[Array, "batch keys"],
) -> Float[Array, "batch heads frames head_dim"]:
    """A CPU takes a long clip's heads one by one, so that their scores stay in its cache."""
    batch, _, frames, _ = queries.shape
    mask = AttentionMask(present[:, None], jnp.zeros((batch, frames), int), None, None)
    if jax.default_backend() != "cpu" or frames < _LONG_FRAMES:
        return attend(queries, None, keys, values, mask)
    heads = [x.swapaxes(0, 1)[:, :, None] for x in (queries, keys, values)]
    mixed = jax.lax.map(lambda x: attend(x[0], None, x[1], x[2], mask), heads)
    return mixed[:, :, 0].swapaxes(0, 1)


@_jit(0, 1)
def _layer(
    config: Wav2Vec2Config,
    frames: int,
    params: PyTree,
    x: Frames,
    present: Bool[Array, "batch keys"],
    cache: tuple[Cache, Cache],
) -> tuple[Frames, tuple[Cache, Cache]]:
    """Runs a layer. The first `frames` frames are final, and move into the cache."""

    def norm(name: str, x: Frames, before: bool) -> Frames:
        return _norm(params[name], x, config.norm_eps) if before == config.pre_norm else x

    qkv = _cast(_dense(params["qkv_proj"], norm("attention_norm", x, True)), cache[0].dtype)
    queries, *new = qkv.reshape(*x.shape[:2], 3, config.heads, -1).transpose(2, 0, 3, 1, 4)
    keys, values = (jnp.concatenate(pair, axis=2) for pair in zip(cache, new, strict=True))
    mixed = _attention(queries, keys, values, present).swapaxes(1, 2).reshape(x.shape)
    x = norm("attention_norm", x + _dense(params["o_proj"], mixed), False)
    hidden = _gelu(_dense(params["up"], norm("mlp_norm", x, True)))
    x = norm("mlp_norm", x + _dense(params["down"], hidden), False)
    if config.adapter_width:
        hidden = _dense(params["adapter_in"], _norm(params["adapter_norm"], x))
        x += _dense(params["adapter_out"], jax.nn.relu(hidden))
    kept = np.s_[:, :, frames : frames + cache[0].shape[2]]
    return x, (keys[kept], values[kept])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _finish(
    config: Wav2Vec2Config,
    frames: int,
    params: PyTree,
    x: Frames,
    present: Bool[Array, "batch keys"],
) -> Encoded:
    present, x = present[:, -x.shape[1] :][:, :frames], x[:, :frames]
    x = _norm(params["norm"], x, config.norm_eps) if config.pre_norm else x
    return Encoded(x, _dense(params["head"], x) if config.symbols else None, present)
