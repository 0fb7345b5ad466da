"""Builds and checks the weights that a Uni-Stream stage starts from."""

import functools
from dataclasses import replace

import ml_dtypes
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import PyTree

from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.layers.language_model import TABLES
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM
from unistream_jax.unistream.feed import read_latents
from unistream_jax.unistream.layouts import SpecialTokens
from unistream_jax.unistream.model import HeadConfig, UniStreamConfig
from unistream_jax.weights.model_folder import ModelFolder
from unistream_jax.weights.tensor_files import LazyTensor

_UTTERANCES_FOR_STATISTICS = 256


def on_text_model(speech: ModelFolder, text: ModelFolder, head: HeadConfig | None) -> ModelFolder:
    """Joins one folder's speech tokenizer to another's language model and text tokenizer."""
    language = text.parts["language_model"]
    width = language.backbone.width
    network = UniStreamConfig(
        language.backbone,
        head or HeadConfig(width, 3 * width),
        SpecialTokens.for_table(language.vocabulary, text.text.size),
        vocabulary=language.vocabulary,
        tied_text_head=language.tied_text_head,
    )
    joined = replace(speech, text=text.text, companions={})
    return joined.with_network("unistream", network, text.params["language_model"])


def with_rows_for_special_tokens(folder: ModelFolder) -> ModelFolder:
    """Extends a pretrained token table that has no spare rows."""
    network = folder.parts["unistream"].with_rows_for_special_tokens()
    weights = dict(folder.params["unistream"])
    for name in set(TABLES) & weights.keys():
        if weights[name].shape[0] < network.vocabulary:
            shape = network.vocabulary, network.backbone.width
            extend = functools.partial(_extended, weights[name], network.vocabulary)
            weights[name] = LazyTensor.computed(shape, np.float32, extend)
    return folder.with_network("unistream", network, weights)


def _extended(table: LazyTensor, rows: int) -> np.ndarray:
    """New rows lie near the mean row, so that they barely change the pretrained predictions."""
    old = np.asarray(table, np.float32)
    noise = np.random.default_rng(0).standard_normal((rows - len(old), old.shape[1]), np.float32)
    return np.concatenate([old, old.mean(axis=0) + 0.1 * old.std(axis=0) * noise])


def latent_statistics(split: Split) -> PyTree:
    """Returns the two scalars that give the acoustic latents mean 0 and variance 1."""
    chosen = np.random.default_rng(0).permutation(len(split))[:_UTTERANCES_FOR_STATISTICS]
    frames = np.concatenate([read_latents(split, int(index)) for index in chosen])
    acoustic = frames[:, :ACOUSTIC_DIM].astype(np.float32)
    return {"latent_scale": 1 / acoustic.std(), "latent_bias": -acoustic.mean()}


def require_same_encoders(stage: str, models: dict[str, ModelFolder]) -> None:
    """Refuses two models, named by their stages, whose speech encoders differ.

    One may be the other's rounding to bfloat16.
    """

    def encoders(folder: ModelFolder) -> dict[tuple[str, ...], LazyTensor]:
        weights = flatten_dict(folder.params.get("speech_tokenizer", {}))
        return {name: tensor for name, tensor in weights.items() if name[0] != "decoder"}

    def rounded(tensor: LazyTensor) -> np.ndarray:
        return np.asarray(tensor).astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)

    first, second = map(encoders, models.values())
    equal = (np.array_equal(rounded(first[name]), rounded(second[name])) for name in first)
    if first.keys() != second.keys() or not all(equal):
        names = " and ".join(map(repr, models))
        raise UserError(
            f"{stage}: {names} have different speech encoders, so they cannot share latents"
        )
