"""VCTK: `txt/p225/p225_001.txt`, and audio below `wav48/` or `wav48_silence_trimmed/`."""

import re
from pathlib import Path

from unistream_jax.corpus.readers.audio_index import is_audio, list_files
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.folder import with_transcripts
from unistream_jax.corpus.readers.split_names import Items, with_splits
from unistream_jax.data.utterance import Problem, Utterance
from unistream_jax.locations import locate


@with_splits
def read_vctk(root: Path, subset: str = "mic1") -> Items:
    """Release 0.92 has each utterance from two microphones. The other fills in for `subset`."""
    recordings, transcripts = DiskTable(), DiskTable()
    for path in list_files(root, ""):
        name = re.sub(r"_mic\d$", "", stem := path.stem.lower())
        if is_audio(path) and stem.endswith(f"_{subset.lower()}"):
            recordings.put(name, [name, str(path)])
        elif is_audio(path):
            recordings.add(name, [name, str(path)])
        elif path.suffix.lower() == ".txt" and name.startswith(f"{path.parent.name.lower()}_"):
            transcripts.add(name, str(path))

    def pair(name: str, audio: str) -> tuple[Utterance, Path | None]:
        transcript = transcripts.pop(name)  # Speaker p315 has none.
        item = Utterance(name, locate(audio), name.partition("_")[0], language="en")
        return item, locate(transcript) if transcript else None

    yield from with_transcripts(root, (pair(*entry) for entry in recordings.values()))
    yield from (Problem(f"{path}: has no audio") for path in transcripts.values())
