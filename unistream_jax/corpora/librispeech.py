"""LibriSpeech: `<speaker>/<chapter>/` folders, each with one `.trans.txt` file."""

from collections.abc import Iterator
from pathlib import Path

from unistream_jax.corpora.audio_index import audio_by_stem, list_files
from unistream_jax.corpora.text_files import numbered_lines
from unistream_jax.corpora.utterance import Problem, Utterance


def read_librispeech(root: Path) -> Iterator[Utterance | Problem]:
    """The `dev-*` and `test-*` subsets become splits of those names, so nothing trains on them."""
    files = list_files(root)
    audio = audio_by_stem(files)
    for transcript in (path for path in files if path.name.lower().endswith(".trans.txt")):
        subset = transcript.absolute().parent.parent.parent.name.lower()
        split = subset if subset.startswith(("dev-", "test-")) else None
        for item in numbered_lines(transcript):
            if isinstance(item, Problem):
                yield item
                continue
            origin, line = item
            name, *words = line.split()
            if name.lower() in audio:
                speaker = name.split("-")[0]
                yield Utterance(name, audio[name.lower()], speaker, " ".join(words), split=split)
            else:
                yield Problem(f"{origin}: no audio file is named {name}")
