"""The texts of the quickstart corpus."""

import random
from collections.abc import Callable

DETERMINERS = ["the", "my", "your", "every"]
ADJECTIVES = ["little", "happy", "old", "green", "yellow", "quiet"]
ACTORS = ["dog", "cat", "bird", "horse", "teacher", "doctor", "sister", "friend"]
ACTIONS = ["sleeps", "sings", "walks", "waits"]
VERBS = ["sees", "likes", "finds", "wants"]
PLACES = ["house", "garden", "river", "window", "table", "door"]
PREPOSITIONS = ["near", "under", "behind"]
TIMES = ["today", "again", "now"]
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
VOCABULARY = sorted(
    DETERMINERS + ADJECTIVES + ACTORS + ACTIONS + VERBS + PLACES + PREPOSITIONS + TIMES + DIGITS
)


def natural_sentence(rng: random.Random) -> str:
    def maybe(words: list[str], chance: float) -> list[str]:
        return [rng.choice(words)] if rng.random() < chance else []

    def phrase(nouns: list[str]) -> list[str]:
        return [rng.choice(DETERMINERS), *maybe(ADJECTIVES, 0.5), rng.choice(nouns)]

    if rng.random() < 0.5:
        predicate = [rng.choice(VERBS), *phrase(ACTORS + PLACES)]
    else:
        predicate = [rng.choice(ACTIONS), rng.choice(PREPOSITIONS), *phrase(PLACES)]
    return " ".join([*phrase(ACTORS), *predicate, *maybe(TIMES, 0.3)])


def digit_string(rng: random.Random) -> str:
    return " ".join(rng.choices(DIGITS, k=rng.randint(1, 9)))


def random_words(rng: random.Random) -> str:
    """Returns words in random order, so that ASR cannot guess them."""
    return " ".join(rng.choices(VOCABULARY, k=rng.randint(1, 12)))


def training_text(rng: random.Random) -> str:
    kinds: list[Callable[[random.Random], str]] = [natural_sentence, digit_string, random_words]
    return rng.choices(kinds, weights=[0.35, 0.1, 0.55])[0](rng)
