import pytest

from unistream_jax.evaluation.error_rates import error_rates, matching_words


@pytest.mark.parametrize(
    ("references", "hypotheses", "wer", "cer"),
    [
        (["It\u2019s ONE, two."], ["it's one two"], 0, 0),
        (["a b c", "d"], ["a x c", "d"], 25, 16.67),  # Over the corpus; a mean would give 16.67.
        (["ab cd"], [""], 100, 100),
        (["a"], ["a b c"], 200, 400),
    ],
)
def test_rates_worked_out_by_hand(references, hypotheses, wer, cer):
    assert error_rates(references, hypotheses) == {"wer": wer, "cer": cer}


def test_only_correct_words_are_matched():
    assert matching_words(["A,", "b-c", "d", "e"], ["x", "a", "y", "d", "e"]) == [
        (0, 1),
        (2, 3),
        (3, 4),
    ]
    assert matching_words(["a"], []) == []
