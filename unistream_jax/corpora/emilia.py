"""Emilia: JSON lines beside folders of MP3s, or WebDataset tars of `<key>.mp3` and `<key>.json`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.recording import Recording
from unistream_jax.corpora.audio_index import find_audio, is_audio, list_files, tar_members
from unistream_jax.corpora.text_files import each, json_fields, json_lines
from unistream_jax.corpora.utterance import Problem, Utterance, language_tag
from unistream_jax.errors import UserError


@dataclass(frozen=True)
class _Entry:
    text: str
    speaker: str | int
    id: str | None = None
    wav: str = ""
    language: str | None = None

    def utterance(self, name: str, audio: Path | Recording) -> Utterance:
        speaker, language = str(self.speaker).strip().lower(), language_tag(self.language)
        return Utterance(self.id or name, audio, speaker, self.text.strip(), language=language)


def read_emilia(source: Path) -> Iterator[Utterance | Problem]:
    """`source` is one such file, or any folder above them."""
    for path in list_files(source, ".jsonl", ".tar") if source.is_dir() else [source]:
        yield from _read_tar(path) if path.suffix.lower() == ".tar" else _read_manifest(path)


def _read_manifest(path: Path) -> Iterator[Utterance | Problem]:
    return json_lines(
        path, _Entry, lambda e: e.utterance(Path(e.wav).stem, find_audio(e.wav, path))
    )


def _read_tar(path: Path) -> Iterator[Utterance | Problem]:
    """The YODAS part has no `id`; its key serves."""
    pairs: dict[str, dict[str, Recording]] = {}
    try:
        for found in tar_members(path):
            name = Path(found.member[0] if found.member else "")
            if is_audio(name) or name.suffix.lower() == ".json":
                key = name.with_suffix("").as_posix()
                pairs.setdefault(key, {})["audio" if is_audio(name) else "json"] = found
    except UserError as error:
        yield Problem(str(error))

    def utterance(key: str) -> Iterator[Utterance]:
        if len(pairs[key]) < 2 or not (member := pairs[key]["json"].member):
            raise UserError("needs both its audio and its .json")
        archive.seek(member[1])
        entry = json_fields(_Entry, archive.read(member[2]))
        yield entry.utterance(Path(key).name, pairs[key]["audio"])

    if pairs:
        with path.open("rb") as archive:
            yield from each(((f"{path}:{key}", key) for key in pairs), utterance)
