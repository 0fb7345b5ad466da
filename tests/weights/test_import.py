"""Checkpoints that transformers made, in and out of this project."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import soundfile

import unistream_jax as us
from tests import foreign, toys
from tests.unistream.toys import NETWORK
from unistream_jax.cli.main import main
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.speech.vibevoice import VibeVoiceConfig
from unistream_jax.unistream.converter import VibeVoiceConverter
from unistream_jax.unistream.layouts import Kind, Vocabulary
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.weights import tensor_files
from unistream_jax.weights.converter import Converter
from unistream_jax.weights.import_export import (
    export_to_transformers,
    open_checkpoint,
    verify_import,
)
from unistream_jax.weights.model_folder import ModelFolder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("diffusers")


@pytest.fixture(scope="module")
def tts():
    return foreign.vibevoice_tts()


@pytest.fixture(scope="module")
def source(tts, tmp_path_factory):
    return foreign.save(tts, tmp_path_factory.mktemp("source"), max_shard_size="100KB")


@pytest.fixture(scope="module")
def imported(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    open_checkpoint(str(source)).model.save(folder)
    return folder


def round_trip(source, folder):
    assert main(["import", str(source), "--out", str(folder / "ours")]) == 0
    export = [
        "export",
        "--model",
        folder / "ours",
        "--layout",
        "transformers",
        "--out",
        folder / "back",
    ]
    assert main(list(map(str, export))) == 0
    return folder / "ours", folder / "back"


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (found[name], tensor))), name


def loads_whole(loader, folder):
    model, problems = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    return model


@pytest.mark.slow
def test_every_module_and_eight_generated_frames_match_transformers(source, imported):
    errors = verify_import(imported, str(source), VibeVoiceConverter("transformers_tts", True))
    assert len(errors) == 7 and all(0 < error < 1e-4 for error in errors.values()), errors


def test_the_asr_model_matches_transformers_and_keeps_its_latents_unscaled(tts, tmp_path):
    asr = foreign.vibevoice_asr(tts)
    source = foreign.save(asr, tmp_path / "source")
    ours, back = round_trip(source, tmp_path)
    errors = verify_import(ours, str(source), VibeVoiceConverter("transformers_asr", False))
    assert len(errors) == 4 and max(errors.values()) < 1e-4, errors
    again = loads_whole(transformers.VibeVoiceAsrForConditionalGeneration, back)
    assert_same_bits(again.state_dict(), asr.state_dict())
    assert again.config.audio_token_id == 340


def test_verification_fails_when_one_weight_differs(tts, tmp_path, monkeypatch, capsys):
    config = transformers.Qwen2Config(**foreign.TEXT_MODEL)
    source = foreign.save(foreign.randomized(transformers.Qwen2ForCausalLM(config)), tmp_path / "s")
    save = ModelFolder.save

    def save_with_a_fault(model, folder):
        model.params["language_model"]["backbone"]["norm"]["scale"] = np.ones(32, np.float32)
        save(model, folder)

    assert main(["import", str(source), "--out", str(tmp_path / "good"), "--verify"]) == 0
    monkeypatch.setattr(ModelFolder, "save", save_with_a_fault)
    assert main(["import", str(source), "--out", str(tmp_path / "bad"), "--verify"]) == 1
    assert "differs from transformers in logits" in capsys.readouterr().err


def test_llama_with_scaled_rotations_and_a_head_of_its_own(tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "original_max_position_embeddings": 48}
    changes = {"rope_parameters": rope | scaling, "tie_word_embeddings": False}
    config = transformers.LlamaConfig(**foreign.TEXT_MODEL | changes)
    source = foreign.save(foreign.randomized(transformers.LlamaForCausalLM(config)), tmp_path / "s")
    ours, back = round_trip(source, tmp_path)
    assert verify_import(ours, str(source), Converter())["logits"] < 1e-4
    assert verify_import(ours, str(back), Converter())["logits"] < 1e-4
    assert_same_bits(foreign.read_tensors(back), foreign.read_tensors(source))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_import_then_export_returns_every_bit(source, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 50_000)
    tensors = {name: x.to(dtype) for name, x in foreign.read_tensors(source).items()}
    foreign.write_tensors(copy := shutil.copytree(source, tmp_path / "source"), tensors)
    ours, back = round_trip(copy, tmp_path)
    assert_same_bits(foreign.read_tensors(back), tensors)
    assert loads_whole(transformers.VibeVoiceForConditionalGeneration, back).dtype == dtype
    assert open_checkpoint(str(back)).model.parts == ModelFolder.open(ours).parts


def test_the_original_tts_layout_gives_the_same_model(source, imported, tmp_path):
    tensors = foreign.read_tensors(source)
    original = foreign.save_original(tmp_path / "o", tensors, "VibeVoiceForConditionalGeneration")
    ours, back = round_trip(original, tmp_path)
    assert ModelFolder.open(ours).parts == ModelFolder.open(imported).parts
    assert_same_bits(foreign.read_tensors(back), tensors)


def test_an_original_asr_file_loses_only_its_spare_decoder_and_tied_head(tts, tmp_path, capsys):
    tensors = foreign.vibevoice_asr(tts).state_dict()
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"]
    spare = {n: x for n, x in tts.state_dict().items() if "audio_tower.decoder" in n}
    source = foreign.save_original(
        tmp_path / "o", tensors | spare, "VibeVoiceForASRStreamingTraining"
    )
    _, back = round_trip(source, tmp_path)
    said = capsys.readouterr().out
    assert f"left out {len(spare)} tensors model.acoustic_tokenizer.decoder." in said
    assert "left out lm_head.weight" in said
    again = loads_whole(transformers.VibeVoiceAsrForConditionalGeneration, back)
    assert_same_bits(again.state_dict(), tensors)


def test_the_earlier_converters_spelling(source, imported, tmp_path):
    tensors = {
        name.replace("timestep_proj.fc", "timestep_embedder.layer_"): tensor
        for name, tensor in foreign.read_tensors(source).items()
    }
    foreign.write_tensors(copy := shutil.copytree(source, tmp_path / "source"), tensors)
    config = json.loads((copy / "config.json").read_text())
    del config["diffusion_head_config"]
    (copy / "config.json").write_text(
        json.dumps(config | {"num_head_layers": 2, "intermediate_size": 96})
    )
    params = jax.tree.map(np.asarray, open_checkpoint(str(copy)).model.params)
    chex.assert_trees_all_equal(params, ModelFolder.open(imported).params)


NORM = "model.language_model.norm.weight"


def edit_tensors(change):
    return lambda folder: foreign.write_tensors(folder, change(foreign.read_tensors(folder)))


def edit_config(section, **changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (config[section] if section else config).update(changes)
        (folder / "config.json").write_text(json.dumps(config))

    return edit


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (edit_tensors(lambda t: {n: t[n] for n in t if n != NORM}), f"{NORM} is missing"),
        (edit_tensors(lambda t: t | {"model.extra": t[NORM]}), "model.extra is not part of"),
        (edit_tensors(lambda t: t | {NORM: t[NORM][:5]}), "(5,), but the config needs it (32,)"),
        (edit_tensors(lambda t: t | {NORM: t[NORM].to(torch.int8)}), "is I8"),
        (edit_config(None, model_type="gpt2"), "model_type must be one of vibevoice, "),
        (edit_config("text_config", hidden_act="gelu"), "text_config: hidden_act"),
        (edit_config("text_config", rope_parameters={"rope_type": "yarn"}), "rope_type"),
        (edit_config("text_config", vocab_size=100), "has rows for 100 tokens"),
        (edit_config("audio_config", downsampling_ratios=[2, 2, 2]), "must multiply to 3200"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "name one with --tokenizer"),
        (lambda folder: min(folder.glob("*.safetensors")).unlink(), "cannot be read"),
        (lambda folder: [path.unlink() for path in folder.glob("model*")], "pickled weights"),
        (shutil.rmtree, "is neither a folder nor a hub id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_checkpoint_is_one_line_and_leaves_nothing(source, tmp_path, capsys, spoil, cause):
    spoil(copy := shutil.copytree(source, tmp_path / "source"))
    assert main(["import", str(copy), "--out", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.glob("*out*"))


def test_import_needs_no_torch(source, tmp_path):
    command = (
        "import sys, unistream_jax.cli.main as m; sys.exit(m.main() or 'torch' in sys.modules)"
    )
    arguments = "import", source, "--out", tmp_path
    subprocess.run([sys.executable, "-c", command, *arguments], check=True)


def test_the_preset_accounts_for_the_released_checkpoint():
    parts = {"speech_tokenizer": VibeVoiceConfig(), "unistream": PRESETS["1.5b"]}
    places = VibeVoiceConverter("original", tts=True).links(parts)
    shapes = {name: link.torch_shape for link in places.values() for name in link.names}
    assert len(shapes) == 1204
    assert sum(int(np.prod(shape)) for shape in shapes.values()) == 2_704_021_987
    if listing := os.environ.get("UNISTREAM_TEST_TENSORS"):
        rows = (line.partition("\t") for line in Path(listing).read_text().splitlines())
        assert shapes == {
            name: tuple(map(int, filter(None, dims.split(",")))) for name, _, dims in rows
        }


def test_the_tokenizer_streams_as_it_runs_offline(imported):
    folder = ModelFolder.open(imported)
    module, params = folder.parts["speech_tokenizer"].module(), folder.params["speech_tokenizer"]
    run = jax.jit(
        lambda method, *inputs: apply_streaming(module, method, params, *inputs), static_argnums=0
    )
    rng = np.random.default_rng(0)
    for method, shape in (("encode", (2, 6 * 3200)), ("decode", (2, 6, 64))):
        whole, state, pieces = rng.standard_normal(shape, np.float32), {}, []
        for piece in np.split(whole, 6, axis=1):
            result, state = run(method, state, piece)
            pieces.append(result)
        joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *pieces)
        chex.assert_trees_all_close(joined, run(method, {}, whole)[0], atol=1e-4)


def test_the_stock_prompt_is_the_authors(imported):
    folder = ModelFolder.open(imported)
    vocab = Vocabulary(folder.parts["unistream"].special_tokens, folder.text)
    words = [folder.text.encode_word(word) for word in ("do", "<|end|>", "fa.")]
    sequence = folder.parts["tts"].build(vocab, words, [1, 1, 1], 1, voice_frames=2)
    bpe = foreign.tokenizer()
    bpe.encode_special_tokens = True
    before = (
        " Transform the text provided by various speakers into speech output, utilizing the "
        "distinct voice of each respective speaker.\n Voice input:\n Speaker 0:"
    )
    after = "\n Text input:\n Speaker 0: do <|end|> fa.\n Speech output:\n"
    expected = [*bpe.encode(before).ids, 323, 325, 325, 324, *bpe.encode(after).ids, 323, 325, 324]
    assert sequence.tokens == expected and sequence.kinds.count(Kind.VOICE) == 2
    assert (
        folder.parts["tts"].build(vocab, words, [1] * 3, 1, with_text=False).tokens == expected[-3:]
    )


@pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")
def test_an_imported_model_speaks_once_its_text_has_ended(imported, tmp_path):
    out = tmp_path / "o.wav"
    assert main(["speak", "--model", str(imported), "--text", "do re.", "--out", str(out)]) == 0
    model = us.load(imported)
    session = model.speak()
    assert not list(session.feed("do re."))
    np.testing.assert_allclose(
        soundfile.read(out)[0], np.concatenate([*session.close()]), atol=1e-4
    )
    with pytest.raises(us.UserError, match="at most 819 tokens"):
        model.speak().feed("do " * 820)
    with pytest.raises(us.UserError, match="not trained for ASR"):
        model.listen()


def test_a_spectral_model_has_no_transformers_layout(tmp_path):
    model = ModelFolder.abstract(
        {"speech_tokenizer": toys.SPECTRAL, "unistream": NETWORK}, toys.TEXT
    )
    with pytest.raises(us.UserError, match="only a model with the vibevoice tokenizer"):
        export_to_transformers(model, tmp_path)


def test_an_export_leaves_custom_heads_out(imported, source, tmp_path):
    class Emotion(us.Head):
        pass

    model = ModelFolder.open(imported).with_network("head.emotion", Emotion(32), {"w": np.ones(3)})
    export_to_transformers(model, tmp_path / "back")
    assert_same_bits(foreign.read_tensors(tmp_path / "back"), foreign.read_tensors(source))


def test_a_text_model_is_imported_verified_and_exported_without_any_system(tmp_path):
    config = transformers.Qwen2Config(**foreign.TEXT_MODEL)
    source = foreign.save(foreign.randomized(transformers.Qwen2ForCausalLM(config)), tmp_path / "s")
    program = """
import sys
for system in ("unistream", "cyclecodec", "flashtts"):
    sys.modules[f"unistream_jax.{system}"] = None
from unistream_jax.cli.weights import Export, Import
source, ours, back = sys.argv[1:]
Import(source, ours, verify=True).run()
Export(ours, back).run()
"""
    folders = source, tmp_path / "ours", tmp_path / "back"
    subprocess.run([sys.executable, "-c", program, *folders], check=True)
    assert_same_bits(foreign.read_tensors(tmp_path / "back"), foreign.read_tensors(source))
