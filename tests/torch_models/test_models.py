import numpy as np
import pytest

from unistream_jax.audio.files import read_audio
from unistream_jax.data.labels import Label
from unistream_jax.errors import UserError
from unistream_jax.evaluation.models import TranscriptScorer
from unistream_jax.torch_models.loading import on_best_device
from unistream_jax.torch_models.recognizers import open_recognizer
from unistream_jax.torch_models.scoring import open_speaker_model

transformers = pytest.importorskip("transformers")


def test_whisper_transcribes_speech_and_scoring_forgives_its_spelling(real_speech):
    scorer = TranscriptScorer(open_recognizer("openai/whisper-tiny"))
    transcript = min(real_speech.glob("LibriSpeech/test-clean/*/*/*.trans.txt"))
    name, text = transcript.read_text().splitlines()[0].split(" ", 1)
    audio = read_audio(transcript.with_name(f"{name}.flac"))
    label = Label(name, "", 1, None, text, "en")
    source, silent = scorer.transcribe(label, audio, [audio[:10]])
    silent |= {"source": source, "language": "en"}
    scorer.count_errors([silent])
    assert source["character_errors"] < 0.3 * source["characters"] < silent["character_errors"]
    (heard,) = scorer.model.as_in_seed_tts().transcribe([audio], ["en"])
    assert scorer.protocol.errors(source["heard"], heard, "en")["word_errors"] <= 2
    with pytest.raises(UserError, match="does not know the language 'xx'"):
        scorer.model.transcribe([audio], ["xx"])


def test_a_wavlm_folder_is_a_speaker_model_and_no_asr_model(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.WavLMConfig(
        **sizes, intermediate_size=16, conv_dim=[8] * 7, tdnn_dim=[8] * 5
    )
    transformers.WavLMForXVector(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    model = open_speaker_model(str(tmp_path))
    for length in (100, 24000):
        vector = model.embed(np.sin(np.arange(length, dtype="f")))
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

    assert on_best_device(torch, "model", place) == device
    assert ("model does not fit on the GPU" in capsys.readouterr().err) != room
