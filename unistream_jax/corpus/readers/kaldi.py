"""A Kaldi data folder: `wav.scp`, and perhaps `segments`, `text` and `utt2spk`."""

import re
from collections.abc import Iterator
from pathlib import Path

from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import find_audio, list_files, listing
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.given_times import seconds, span
from unistream_jax.corpus.readers.manifests import read_each
from unistream_jax.corpus.readers.split_names import Items, with_splits
from unistream_jax.corpus.readers.text_files import each, numbered_lines
from unistream_jax.data.utterance import Problem, Utterance
from unistream_jax.errors import UserError

_TABLES = ("wav.scp", "text", "utt2spk")


def keyed(line: str) -> tuple[str, str]:
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest)


@with_splits
def read_kaldi(source: Path) -> Items:
    """`source` is one such folder, or any folder above them, such as a recipe's `data`."""
    if source.is_file():
        return _utterances(source)
    found: list[Path] = []
    for path in list_files(source, "wav.scp"):
        # Those inside another, such as `split4/1`, repeat it, and `local` holds drafts.
        is_copy = found and found[-1].parent in path.parents
        if path.name.lower() == "wav.scp" and not (is_copy or source / "local" in path.parents):
            found.append(path)
    if not found:
        raise UserError(f"{source}: has no wav.scp")
    return read_each(source, found, _utterances)


def _utterances(scp: Path) -> Items:
    """Without `utt2spk`, each recording counts as a speaker."""
    files = {path.name.lower(): path for path in listing(scp.parent)[0]} | {"wav.scp": scp}
    tables = {name: DiskTable() for name in _TABLES}
    for name in (name for name in _TABLES if name in files):
        for item in numbered_lines(files[name]):
            if isinstance(item, Problem):
                yield item
                continue
            key, value = keyed(item[1])
            if not tables[name].add(key, [key, value]):
                yield Problem(f"{item[0]}: {key} is listed more than once")

    def utterance(line: str) -> Iterator[Utterance]:
        key, rest = keyed(line)
        _, text = tables["text"].pop(key) or (key, "")
        recording, times, channel = _segment(rest) if "segments" in files else (key, None, None)
        if not (entry := tables["wav.scp"].get(recording)):
            raise UserError(f"wav.scp has no recording {recording}")
        path = find_audio(_file_name(key, entry[1]), scp)
        audio = path if channel is None else Recording(path, channel=channel)
        _, speaker = tables["utt2spk"].get(key, (key, recording))
        yield Utterance(key, audio, speaker.lower(), text, span=times)

    lines = numbered_lines(files.get("segments", files["wav.scp"]))
    if "segments" not in files:  # Its unreadable lines have been named.
        lines = (line for line in lines if not isinstance(line, Problem))
    yield from each(lines, utterance)
    yield from (
        Problem(f"{files['text']}: {key} has no audio") for key, _ in tables["text"].values()
    )


def _segment(fields: str) -> tuple[str, tuple[float, float | None], int | None]:
    """The recording, the span, and the channel, which counts from 0 or from A."""
    try:
        recording, first, last, *rest = fields.split()
        start, end = seconds(first), seconds(last)
        (name,) = rest or ["-1"]
        channel = "ab".index(name.lower()) if name.isalpha() else int(name)
    except ValueError:
        raise UserError("expected 'utterance recording start end', and perhaps a channel") from None
    return recording, span(start, None if end == -1 else end), None if channel < 0 else channel


def _file_name(key: str, entry: str) -> str:
    if entry.endswith("|") or entry.startswith("|") or entry == "-":
        raise UserError(f"{key}: its audio comes from a command, which is never run")
    if re.search(r"\.ark:\d+$", entry, re.IGNORECASE):
        raise UserError(f"{key}: its audio lies in a Kaldi archive, which cannot be read")
    return entry.strip('"')
