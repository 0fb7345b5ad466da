from tokenizers import Tokenizer, models, pre_tokenizers

from unistream_jax.data.labels import Label
from unistream_jax.data.utterance import Word
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.batches import AsrTask, Source
from unistream_jax.unistream.feed import lay_out
from unistream_jax.unistream.layouts import SpecialTokens, Vocabulary


def test_stored_capitals_reach_a_cased_tokenizer_in_normal_case():
    bpe = Tokenizer(models.WordLevel({"a": 0, "He": 1, "said": 2, "?": 3}, "?"))
    bpe.pre_tokenizer = pre_tokenizers.Whitespace()
    vocab = Vocabulary(SpecialTokens.after(4), TextTokenizer(bpe))
    label = Label("x", "", 24000, (Word("HE", 0, 0.3), Word("SAID", 0.4, 0.8)))
    task = AsrTask(sources=(Source("x"),), rows=1, row_length=64)
    assert [token for token in lay_out(task, vocab, label).tokens if token < 4] == [1, 2]
