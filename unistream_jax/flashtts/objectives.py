"""The objectives of FlashTTS's stages. Each one's `params` are keyed by network."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import TOKEN_VALUES
from unistream_jax.data.ctc_batches import CTC_CLASSES, CtcBatch
from unistream_jax.data.packing import NO_TARGET
from unistream_jax.flashtts.batches import TokenCrops, Tracks
from unistream_jax.flashtts.model import MtpHeads, TrackModel
from unistream_jax.flashtts.semantic_tokenizer import SemanticTokenizer
from unistream_jax.flashtts.token_to_mel import Conditions, TokenToMel
from unistream_jax.layers.conv_stack import ConvStack, by_token
from unistream_jax.layers.quantizers import code_shares, perplexity
from unistream_jax.losses import mean_flow
from unistream_jax.losses.codec import speaker_contrast
from unistream_jax.losses.speech_tokenizer import absolute_error, ctc_loss
from unistream_jax.losses.term import Term, masked_term
from unistream_jax.losses.tokens import asr_cross_entropy, asr_distillation, token_errors

_DROPPED_SHARE = 0.2


@dataclass(frozen=True)
class SemanticObjective:
    """CTC makes the tokens spell the words, but leaves most of them blank. So a second head
    rebuilds the mel frames, given a speaker vector from another row. Neither head is kept.
    """

    tokenizer: SemanticTokenizer

    @property
    def _heads(self) -> dict[str, ConvStack]:
        width = self.tokenizer.config.width
        return {
            "ctc": ConvStack(width, 1, CTC_CLASSES),
            "mel": ConvStack(width, 2, TOKEN_VALUES),
        }

    def init(self, key: PRNGKeyArray) -> PyTree:
        config = self.tokenizer.config
        inputs = {"ctc": config.digits, "mel": config.digits + config.speaker.features}
        heads = {
            name: head.init(key, jnp.zeros((1, 1, inputs[name])), jnp.ones((1, 1), bool))["params"]
            for name, head in self._heads.items()
        }
        return {"semantic_tokenizer": config.init_params(key), "heads": heads}

    def __call__(
        self, params: PyTree, constants: PyTree, batch: CtcBatch, key: PRNGKeyArray
    ) -> dict[str, Term]:
        tokenizer = self.tokenizer.with_params(params["semantic_tokenizer"])
        digits, codes = tokenizer.quantize(batch.log_mel)
        speaker = tokenizer.speaker(batch.log_mel)
        mel, present = by_token(batch.log_mel)

        def head(name: str, x: Array) -> Any:
            weights = {"params": params["heads"][name]}
            return self._heads[name].apply(weights, x.astype(tokenizer.dtype), present)

        partner = speaker[jnp.arange(len(speaker)) ^ 1][:, None].repeat(digits.shape[1], axis=1)
        scaled = jnp.concatenate([speaker.shape[-1] ** 0.5 / 2 * digits, 4 * partner], axis=-1)
        shares = code_shares(codes, tokenizer.config.codes)
        return {
            "ctc": ctc_loss(head("ctc", digits), batch.spelling, batch.counts, batch.counts > 0),
            "mel": absolute_error(head("mel", scaled), mel, present),
            "contrast": speaker_contrast(speaker, batch.speakers),
            "code_perplexity": Term(perplexity(shares), jnp.ones(())),
        }


@dataclass(frozen=True)
class TrackObjective:
    """`name_words` adds an aid for a model that starts from nothing, where there are word times:
    the state must also name the text token under way and the next. It is not in the paper.
    """

    model: TrackModel
    name_words: bool = False

    def init(self, key: PRNGKeyArray) -> PyTree:
        width = self.model.config.backbone.width
        aids = {"aids": jnp.zeros((2, width, width))} if self.name_words else {}
        return {"flashtts": self.model.init_params(key), **aids}

    def __call__(
        self, params: PyTree, constants: PyTree, rows: Tracks, key: PRNGKeyArray
    ) -> dict[str, Term]:
        model = self.model.with_params(params["flashtts"])
        hidden = model.hidden_states(rows)
        scored = (
            model.speech_logits(hidden),
            jnp.maximum(rows.targets, 0),
            rows.targets != NO_TARGET,
        )
        terms = {"speech_ce": asr_cross_entropy(*scored), "speech_errors": token_errors(*scored)}
        for index, name in enumerate(("word", "next_word") if self.name_words else ()):
            logits = model.text_logits(hidden @ params["aids"][index].astype(hidden.dtype))
            words = rows.spoken[..., index]
            terms[f"{name}_ce"] = asr_cross_entropy(
                logits, jnp.maximum(words, 0), words != NO_TARGET
            )
        return terms


def draft_targets(
    rows: Tracks, ahead: int
) -> tuple[Int[Array, "rows length"], Bool[Array, "rows length"]]:
    """The target `ahead` positions later, where that lies in the same sequence."""
    targets, positions = (jnp.roll(x, -ahead, axis=1) for x in (rows.targets, rows.positions))
    mask = (rows.targets != NO_TARGET) & (positions == rows.positions + ahead)
    return jnp.maximum(targets, 0), mask


@dataclass(frozen=True)
class MtpObjective:
    """The backbone and its output layer are constants.

    `overlap_k` is the chance that head k's draft is accepted at temperature 1, if those before are.
    """

    model: TrackModel
    heads: MtpHeads

    def __call__(
        self, params: PyTree, backbone: PyTree, rows: Tracks, key: PRNGKeyArray
    ) -> dict[str, Term]:
        model = self.model.with_params(backbone)
        hidden, terms = model.hidden_states(rows), {}
        drafts = self.heads.with_params(params["draft_heads"])(hidden)
        own = model.speech_logits(hidden)
        for k in range(1, self.heads.config.heads + 1):
            logits, verifier = model.speech_logits(drafts[:, :, k - 1]), jnp.roll(own, -k, axis=1)
            targets, mask = draft_targets(rows, k)
            overlap = jnp.minimum(jax.nn.softmax(logits), jax.nn.softmax(verifier)).sum(axis=-1)
            terms[f"ce_{k}"] = asr_cross_entropy(logits, targets, mask)
            terms[f"kl_{k}"] = asr_distillation(logits, verifier, mask)
            terms[f"overlap_{k}"] = masked_term(overlap, mask)
        return terms


@dataclass(frozen=True)
class FlowObjective:
    """Flow matching; or with a `teacher`, whose parameters are the constants, mean flow."""

    network: TokenToMel
    times: mean_flow.FlowTimes
    teacher: TokenToMel | None = None

    def __call__(
        self, params: PyTree, teacher_params: PyTree, batch: TokenCrops, key: PRNGKeyArray
    ) -> dict[str, Term]:
        def draw(example: Array) -> tuple[Float[Array, "tokens values"], Float[Array, " 6"]]:
            one, other = jax.random.split(jax.random.fold_in(key, example))
            return jax.random.normal(one, batch.mel.shape[1:]), jax.random.normal(other, (6,))

        noise, normal = jax.vmap(draw)(batch.examples)
        r, t = self.times(normal[:, None, :5])
        z, given = mean_flow.on_path(batch.mel, noise, t), Conditions(*batch[1:4])
        if self.teacher is None:
            dropped = jax.scipy.special.ndtr(normal[:, 5]) < _DROPPED_SHARE
            given = given.dropped(dropped, self.network.config.codes)

        def velocity(z: Array, r: Array, t: Array) -> Array:
            return self.network.velocity(params["token_to_mel"], z, r, t, given)

        if self.teacher is None:
            target = mean_flow.towards(batch.mel, z, t)
            return {"flow": mean_flow.flow_matching_loss(velocity(z, t, t), target, batch.present)}
        v = self.teacher.velocity(teacher_params, z, t, t, given, guided=True)
        return {"mean_flow": mean_flow.mean_flow_loss(velocity, z, v, r, t, batch.present)}
