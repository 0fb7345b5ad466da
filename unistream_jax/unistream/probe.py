"""The layer probe: how alike a word's states are across modalities and across tasks."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.timebase import FRAME_RATE, frames_until
from unistream_jax.data.labels import Label
from unistream_jax.data.shards import Split
from unistream_jax.errors import Rejected, UserError
from unistream_jax.evaluation import bootstrap, metrics
from unistream_jax.evaluation.fingerprints import data_fingerprints
from unistream_jax.evaluation.result import Result
from unistream_jax.evaluation.result_folder import claim
from unistream_jax.evaluation.selection import choose_prompts, chosen
from unistream_jax.layers.execution import cast_for_inference, compute_dtype, on_device
from unistream_jax.progress import tracked
from unistream_jax.speech.batch_encoder import BatchEncoder
from unistream_jax.text.casing import normal_case
from unistream_jax.unistream.batches import Example, Rows, RowShape, pack_row, stack_rows
from unistream_jax.unistream.layouts import (
    AsrLayout,
    Interleaved,
    Kind,
    StockLayout,
    TtsLayout,
    Vocabulary,
)
from unistream_jax.unistream.model import UniStream
from unistream_jax.unistream.objective import hidden_states
from unistream_jax.weights.model_folder import ModelFolder, loaded_fingerprint

# A view is (task, modality), each 0 or 1: ASR or TTS; text or speech.
PAIRS = {
    "speech and text, in ASR": ((0, 1), (0, 0)),
    "speech and text, in TTS": ((1, 1), (1, 0)),
    "text, across tasks": ((0, 0), (1, 0)),
    "speech, across tasks": ((0, 1), (1, 1)),
}
_TAG = 1 << 24  # Beyond any vocabulary.
Pooling = Float[np.ndarray, "modalities words length"]
WordStates = Float[np.ndarray, "tasks modalities words layers width"]


def probe_layers(
    models: dict[str, ModelFolder],
    split: Split,
    limit: int | None = 64,
    seed: int = 0,
    folder: Path | None = None,
) -> Result:
    """All models read the first one's layouts and latents, teacher-forced."""
    name, first = next(iter(models.items()))
    config = first.config
    if not (config.asr and config.tts) or isinstance(config.tts, StockLayout):
        raise UserError(f"{name}: the probe needs a Uni-Stream that was trained on both tasks")
    used = list(
        _examples(first, split, chosen(np.flatnonzero(split.index["words"] > 0), limit), seed)
    )
    if len(used) < 2:
        raise UserError(f"{split.folder}: '{split.name}' needs two utterances with word times")
    items = [{"id": label.id, "speaker": label.speaker, "text": label.text} for label, _ in used]

    def inputs() -> dict[str, Any]:
        each = [loaded_fingerprint(x.config, x.params, x.text) for x in models.values()]
        return {"model": each} | data_fingerprints(split)

    claim(folder, inputs, {"task": "probe", "utterances": len(items), "seed": seed})
    groups, curves = metrics.units(items)[1], {}
    for name, model in models.items():
        if model.config.unistream != config.unistream:
            raise UserError(f"{name}: has another architecture or vocabulary")
        states = _word_states(
            model, [tasks for _, tasks in used], (config.asr.window, config.tts.window)
        )
        curves[name] = {
            pair: _curve([s[one] for s in states], [s[other] for s in states], groups)
            for pair, (one, other) in PAIRS.items()
        }
    own = next(iter(curves.values()))
    layers = [
        dict(zip(own, row, strict=True))
        for row in zip(*(x["mean"] for x in own.values()), strict=True)
    ]
    settings = {"task": "probe", "model": ", ".join(models), "split": split.name, "seed": seed}
    return Result(settings, items, {"layers": layers, "curves": curves})


def matched_similarity(
    one: Sequence[Float[np.ndarray, "words layers width"]],
    other: Sequence[Float[np.ndarray, "words layers width"]],
) -> Float[np.ndarray, "utterances layers"]:
    """Summed over an utterance's words: the cosine to itself, less that to other utterances' words.

    Each side is centred first.
    """

    def directions(side: Sequence[np.ndarray]) -> list[np.ndarray]:
        centre = np.concatenate(side).mean(axis=0)
        return [
            (x - centre) / (np.linalg.norm(x - centre, axis=-1, keepdims=True) + 1e-9) for x in side
        ]

    ours, theirs = directions(one), directions(other)
    total, count = sum(x.sum(axis=0) for x in theirs), sum(map(len, theirs))
    return np.array(
        [
            (a * (b - (total - b.sum(axis=0)) / (count - len(b)))).sum(axis=(0, 2))
            for a, b in zip(ours, theirs, strict=True)
        ]
    )


def _curve(one: list[np.ndarray], other: list[np.ndarray], groups: list[str]) -> dict[str, Any]:
    totals, words = matched_similarity(one, other), np.array([[len(x)] for x in one], float)
    mean = bootstrap.ratio(totals, words)
    low, high = bootstrap.interval(mean, bootstrap.deviations(totals, words, groups))
    return {
        name: x.round(3).tolist() for name, x in {"mean": mean, "low": low, "high": high}.items()
    }


def _examples(
    model: ModelFolder, split: Split, indices: list[int], seed: int
) -> Iterator[tuple[Label, list[tuple[Example, Pooling]]]]:
    config = model.config
    assert config.speech_tokenizer and config.unistream and config.asr and config.tts
    encoder = BatchEncoder(config.speech_tokenizer, model.params["speech_tokenizer"])
    vocab = Vocabulary(config.unistream.special_tokens, model.text)
    drawn = zip(indices, choose_prompts(split, indices, seed), strict=True)
    prompts = {index: prompt for index, (prompt, _) in drawn if prompt is not None}
    needed = sorted({*prompts, *prompts.values()})
    encoded = encoder([encoder.inputs(normalize_loudness(split.audio(index))) for index in needed])
    latents = dict(zip(needed, encoded, strict=True))
    for index, prompt in prompts.items():
        label, voice = split.labels[index], latents[prompt][: config.tts.voice_frames]
        try:
            built = [_built(x, vocab, label, len(voice)) for x in (config.asr, config.tts)]
        except Rejected:
            continue
        voices = zip(built, (None, voice), strict=True)
        yield label, [(Example(0, s, latents[index], v), pooling) for (s, pooling), v in voices]


def _built(
    layout: AsrLayout | TtsLayout, vocab: Vocabulary, label: Label, voice_frames: int
) -> tuple[Interleaved, Pooling]:
    """The layout is walked with a tag for each token, which shows where each word came to lie."""
    timed = label.words or ()
    cased = zip(normal_case([word.text for word in timed]), timed, strict=True)
    words = [(ids, word) for text, word in cased if (ids := vocab.text.encode_word(text))]
    tokens = [token for ids, _ in words for token in ids]
    edges = np.cumsum([0, *(len(ids) for ids, _ in words)]) + _TAG
    tags = [*map(range, edges, edges[1:])]
    ends = [frames_until(w.end, label.frames) for _, w in words]
    if isinstance(layout, AsrLayout):
        sequence = layout.build(vocab.special_tokens, tags, ends, label.frames)
    else:
        sequence = layout.build(vocab, tags, ends, label.frames, voice_frames)
    # A word that is also shown as lookahead counts where it is spoken, which is the later place.
    places = {token: place for place, token in enumerate(sequence.tokens)}
    frames = np.flatnonzero(np.equal(sequence.kinds, Kind.SPEECH))
    pooling = np.zeros((2, len(words), len(sequence)), np.float32)
    for n, ((_, word), own, end) in enumerate(zip(words, tags, ends, strict=True)):
        pooling[0, n, [places[tag] for tag in own]] = 1
        pooling[1, n, frames[min(int(word.start * FRAME_RATE), end - 1) : end]] = 1
    sequence.tokens = [tokens[x - _TAG] if x >= _TAG else x for x in sequence.tokens]
    return sequence, pooling / pooling.sum(axis=-1, keepdims=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer_states(
    network: UniStream, window: int, params: PyTree, rows: Rows
) -> Float[Array, "layers length width"]:
    _, kept = network.apply(
        {"params": params}, rows, window, method=hidden_states, mutable=["states"]
    )
    return jax.tree.leaves(kept)[0][:, 0].astype(np.float32)


def _word_states(
    model: ModelFolder, utterances: list[list[tuple[Example, Pooling]]], windows: tuple[int, int]
) -> list[WordStates]:
    assert model.config.unistream is not None
    network = UniStream(model.config.unistream, compute_dtype())
    weights = cast_for_inference(model.params["unistream"], network.dtype)
    params = on_device(weights)
    length = max(len(example.sequence) for tasks in utterances for example, _ in tasks)

    def pooled(example: Example, pooling: Pooling, window: int) -> np.ndarray:
        rows = stack_rows([pack_row([example], RowShape(length, length, 0))])
        states = np.asarray(_layer_states(network, window, params, rows))[:, : pooling.shape[-1]]
        return np.einsum("mwp,lpd->mwld", pooling, states, optimize=True)

    return [
        np.stack([pooled(*task, window) for task, window in zip(tasks, windows, strict=True)])
        for tasks in tracked(utterances, "probe", len(utterances))
    ]
