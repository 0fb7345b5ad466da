import numpy as np
import pytest

from unistream_jax.audio.files import read_audio
from unistream_jax.data.labels import Label
from unistream_jax.errors import UserError
from unistream_jax.evaluation.listening import Listener
from unistream_jax.torch_models.choice import open_recognizer, open_speaker_judge
from unistream_jax.torch_models.device import on_best_device

transformers = pytest.importorskip("transformers")


def test_whisper_hears_speech_and_scoring_forgives_its_spelling(real_speech):
    listener = Listener(open_recognizer("openai/whisper-tiny"))
    transcript = min(real_speech.glob("LibriSpeech/test-clean/*/*/*.trans.txt"))
    name, text = transcript.read_text().splitlines()[0].split(" ", 1)
    audio = read_audio(transcript.with_name(f"{name}.flac"))
    label = Label(name, "", 1, None, text, "en")
    source, silent = listener.hear(label, audio, [audio[:10]])
    assert source["character_errors"] < 0.3 * source["characters"] < silent["character_errors"]
    (heard,) = listener.judge.as_in_seed_tts().transcribe([audio], ["en"])
    assert listener.scored(label, source["heard"], heard)["word_errors"] <= 2
    with pytest.raises(UserError, match="does not know the language 'xx'"):
        listener.judge.transcribe([audio], ["xx"])


def test_a_wavlm_folder_judges_speakers_and_not_words(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.WavLMConfig(
        **sizes, intermediate_size=16, conv_dim=[8] * 7, tdnn_dim=[8] * 5
    )
    transformers.WavLMForXVector(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    judge = open_speaker_judge(str(tmp_path))
    for length in (100, 24000):
        vector = judge.embed(np.sin(np.arange(length, dtype="f")))
        assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-4)
    with pytest.raises(UserError, match="neither Whisper nor"):
        open_recognizer(str(tmp_path))


@pytest.mark.parametrize(("room", "device"), [(True, "cuda"), (False, "cpu")])
def test_a_model_without_room_on_the_gpu_runs_on_the_cpu(monkeypatch, capsys, room, device):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def place(device):
        if device == "cuda" and not room:
            raise torch.OutOfMemoryError
        return device

    assert on_best_device(torch, "judge", place) == device
    assert ("judge does not fit on the GPU" in capsys.readouterr().err) != room
