"""The networks and weights that exist before a Uni-Stream stage's first step."""

import functools
from dataclasses import replace

import ml_dtypes
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import PyTree

from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.folders import is_finished
from unistream_jax.layers.language_model import TABLES
from unistream_jax.recipes.experiment import Experiment, Run
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM
from unistream_jax.unistream.feed import read_latents
from unistream_jax.unistream.layouts import SpecialTokens
from unistream_jax.unistream.model import HeadConfig, UniStreamConfig
from unistream_jax.unistream.stages import UniStreamStage
from unistream_jax.unistream.tokenizer_stages import LatentsStage
from unistream_jax.weights.model_folder import ModelFolder
from unistream_jax.weights.tensor_files import LazyTensor

_UTTERANCES_FOR_STATISTICS = 256


def with_network(folder: ModelFolder, network: UniStreamConfig, weights: PyTree) -> ModelFolder:
    """`weights` may be a part of the network's, or none."""
    config = replace(folder.config, unistream=network)
    return replace(folder, config=config, params=folder.params | {"unistream": weights})


def on_text_model(speech: ModelFolder, text: ModelFolder, head: HeadConfig | None) -> ModelFolder:
    """One folder's speech tokenizer with another's language model and text tokenizer."""
    language = text.config.language_model
    assert language is not None
    width = language.backbone.width
    network = UniStreamConfig(
        language.backbone,
        head or HeadConfig(width, 3 * width),
        SpecialTokens.for_table(language.vocabulary, text.text.size),
        vocabulary=language.vocabulary,
        tied_text_head=language.tied_text_head,
    )
    joined = replace(speech, text=text.text, companions={})
    return with_network(joined, network, text.params["language_model"])


def with_rows_for_special_tokens(folder: ModelFolder) -> ModelFolder:
    """Lengthens a pretrained token table that has no spare rows."""
    assert folder.config.unistream is not None
    network = folder.config.unistream.with_rows_for_special_tokens()
    weights = dict(folder.params["unistream"])
    for name in set(TABLES) & weights.keys():
        if weights[name].shape[0] < network.vocabulary:
            shape = network.vocabulary, network.backbone.width
            lengthen = functools.partial(_lengthened, weights[name], network.vocabulary)
            weights[name] = LazyTensor.computed(shape, np.float32, lengthen)
    return with_network(folder, network, weights)


def _lengthened(table: LazyTensor, rows: int) -> np.ndarray:
    """New rows lie near the mean row, so that they barely change the pretrained predictions."""
    old = np.asarray(table, np.float32)
    noise = np.random.default_rng(0).standard_normal((rows - len(old), old.shape[1]), np.float32)
    return np.concatenate([old, old.mean(axis=0) + 0.1 * old.std(axis=0) * noise])


def latent_statistics(split: Split) -> PyTree:
    """The two scalars that give the acoustic latents mean 0 and variance 1."""
    chosen = np.random.default_rng(0).permutation(len(split))[:_UTTERANCES_FOR_STATISTICS]
    frames = np.concatenate([read_latents(split, int(index)) for index in chosen])
    acoustic = frames[:, :ACOUSTIC_DIM].astype(np.float32)
    return {"latent_scale": 1 / acoustic.std(), "latent_bias": -acoustic.mean()}


def require_same_encoders(
    stage: str, one: tuple[str, ModelFolder], other: tuple[str, ModelFolder]
) -> None:
    """Each model comes with the name of the stage that made it."""
    if not same_encoders(one[1], other[1]):
        raise UserError(
            f"{stage}: '{one[0]}' and '{other[0]}' have different speech encoders, "
            "so they cannot share latents"
        )


def same_encoders(one: ModelFolder, other: ModelFolder) -> bool:
    """Whether two models read the same latents. One may be the other's rounding to bfloat16."""

    def encoders(folder: ModelFolder) -> dict[tuple[str, ...], LazyTensor]:
        weights = flatten_dict(folder.params.get("speech_tokenizer", {}))
        return {name: tensor for name, tensor in weights.items() if name[0] != "decoder"}

    def rounded(tensor: LazyTensor) -> np.ndarray:
        return np.asarray(tensor).astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)

    ours, theirs = encoders(one), encoders(other)
    return ours.keys() == theirs.keys() and all(
        np.array_equal(rounded(ours[name]), rounded(theirs[name])) for name in ours
    )


def check_shared_encoders(run: Run, name: str, model: ModelFolder) -> None:
    """Compares the stage `name`'s model with each that exists and will read the same latents."""
    readers: dict[str, str] = {}
    for stage in run.experiment.stages:
        origins = {_origin(run.experiment, needed) for needed in stage.needs}
        if isinstance(stage, UniStreamStage) and name in origins:
            readers = dict.fromkeys(sorted(origins - {name}), stage.name) | readers
    for other, reader in readers.items():
        if model.config.speech_tokenizer and is_finished(run.output(other)):
            theirs = run.model(other)
            if theirs.config.speech_tokenizer:  # A text model has none.
                require_same_encoders(reader, (name, model), (other, theirs))


def _origin(experiment: Experiment, name: str) -> str:
    """The stage from which this one has its speech encoders."""
    match experiment[name]:
        case UniStreamStage(start=earlier) | LatentsStage(tokenizer=earlier):
            return _origin(experiment, earlier)
    return name
