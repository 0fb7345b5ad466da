"""Writes one small corpus in each format, as any of several programs would save it."""

import csv
import io
import json
import tarfile
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile


class Clip(NamedTuple):
    name: str
    speaker: str
    text: str


def clips(first=0):
    texts = ['"Zoë, go; now', 'she said "no" | yes', "plain words here"]
    speakers = ["p1", "p2", "p2"]
    return [
        Clip(f"{s}_{first + n}", s, t) for n, (s, t) in enumerate(zip(speakers, texts, strict=True))
    ]


def wav(level=0.1, seconds=0.1):
    samples = np.full(round(24000 * seconds), level)
    soundfile.write(buffer := io.BytesIO(), samples, 24000, format="WAV")
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            content = content if isinstance(content, bytes) else content.encode()
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@dataclass(frozen=True)
class Style:
    encoding: str = "utf-8"
    newline: str = "\n"
    blank_rows: bool = False
    backslashes: bool = False
    delimiter: str | None = None
    quote_all: bool = False
    title_case: bool = False
    decimal_comma: bool = False

    def encoded(self, text):
        return text.replace("\n", self.newline * (1 + self.blank_rows)).encode(self.encoding)

    def path(self, name):
        return name.replace("/", "\\") if self.backslashes else name

    def table(self, header, rows, delimiter):
        quoting = csv.QUOTE_ALL if self.quote_all else csv.QUOTE_MINIMAL
        options = {"delimiter": self.delimiter or delimiter, "quoting": quoting}
        writer = csv.writer(text := io.StringIO(), lineterminator="\n", **options)
        writer.writerow(f" {x.replace('_', ' ').title()}" if self.title_case else x for x in header)
        for row in rows:
            numbers = (str(x).replace(".", "," if self.decimal_comma else ".") for x in row)
            writer.writerow(
                x if isinstance(x, str) else n for x, n in zip(row, numbers, strict=True)
            )
            writer.writerows([[""] * len(header)] * self.blank_rows)
        return self.encoded(text.getvalue())


@dataclass
class Corpus:
    """Each method writes a part called `name` below `root`, and gives that part's own path."""

    root: object
    style: Style = Style()

    def _text(self, name, text):
        return write(self.root / name, self.style.encoded(text))

    def _audio(self, folder, clips):
        for clip in clips:
            write(self.root / folder / f"{clip.name}.wav", sound(clip))
        return [self.style.path(f"{folder}/{clip.name}.wav") for clip in clips]

    def _lines(self, name, clips, key, **more):
        pairs = zip(self._audio("wavs", clips), clips, strict=True)
        rows = ({key: path, "text": c.text, "speaker": c.speaker} | more for path, c in pairs)
        return self._text(name, json_lines(rows))

    def jsonl(self, name, clips):
        return self._lines(f"{name}.jsonl", clips, "audio")

    def nemo(self, name, clips):
        return self._lines(f"{name}_manifest.json", clips, "audio_filepath", duration=0.1)

    def csv(self, name, clips):
        pairs = zip(self._audio("wavs", clips), clips, strict=True)
        rows = [(path, c.text, c.speaker, 0.0, 0.1) for path, c in pairs]
        header = "audio_path", "text", "speaker_id", "start", "end"
        return write(self.root / f"{name}.csv", self.style.table(header, rows, ","))

    def common_voice(self, name, clips):
        self._audio("clips", clips)
        rows = [(c.speaker, f"{c.name}.wav", c.text) for c in clips]
        table = self.style.table(("client_id", "path", "sentence"), rows, "\t")
        return write(self.root / f"{name}.tsv", table)

    def audiofolder(self, name, clips):
        self._audio(f"{name}/data", clips)
        rows = [(self.style.path(f"data/{c.name}.wav"), c.text, c.speaker) for c in clips]
        table = self.style.table(("file_name", "transcription", "speaker"), rows, ",")
        return write(self.root / name / "metadata.csv", table).parent

    def parquet(self, name, clips):
        audio = [{"bytes": sound(c), "path": f"{c.name}.wav"} for c in clips]
        pairs = zip(audio, clips, strict=True)
        rows = [{"audio": a, "sentence": c.text, "speaker_id": c.speaker} for a, c in pairs]
        return write_parquet(self.root / f"data/{name}-00000-of-00001.parquet", rows)

    def webdataset(self, name, clips):
        members = {}
        for c in clips:
            members[f"{c.name}.wav"] = sound(c)
            members[f"{c.name}.txt"] = self.style.encoded(c.text + "\n")
            members[f"{c.name}.json"] = self.style.encoded(json.dumps({"speaker": c.speaker}))
        return write_tar(self.root / f"{name}-000000.tar", members)

    def _beside(self, name, clips, folder, ending):
        for c in clips:
            self._audio(f"{name}/{folder.format(c)}", [c])
            self._text(f"{name}/{folder.format(c)}/{c.name}{ending}", c.text + "\n")
        return self.root / name

    def folder(self, name, clips):
        return self._beside(name, clips, "{0.speaker}", ".txt")

    def mfa(self, name, clips):
        return self._beside(name, clips, "{0.speaker}", ".lab")

    def named(self, name, clips):
        return self._beside(name, clips, ".", ".txt")

    def libritts(self, name, clips):
        return self._beside(name, clips, "{0.speaker}/9", ".normalized.txt")

    def vctk(self, name, clips):
        for c in clips:
            self._audio(f"{name}/wav48/{c.speaker}", [c])
            self._text(f"{name}/txt/{c.speaker}/{c.name}.txt", c.text + "\n")
        return self.root / name

    def librispeech(self, name, clips):
        for c in clips:
            folder, key = f"{name}/{c.speaker}/{c.name}", f"{c.speaker}-{c.name}"
            self._audio(folder, [c._replace(name=key)])
            self._text(f"{folder}/{c.speaker}.trans.txt", f"{key} {c.text}\n")
        return self.root / name

    def an4(self, name, clips):
        clips = [c._replace(name=f"{c.name}-{c.speaker}-b") for c in clips]
        self._audio(f"{name}/wav", clips)
        lines = "".join(f"<s> {c.text} </s> ({c.name})\n" for c in clips)
        self._text(f"{name}/etc/an4_train.transcription", lines)
        return self.root / name

    def kaldi(self, name, clips):
        tables = {
            "wav.scp": self._audio("wavs", clips),
            "text": [c.text for c in clips],
            "utt2spk": [c.speaker for c in clips],
        }
        for table, values in tables.items():
            lines = (f"{c.name} {value}\n" for c, value in zip(clips, values, strict=True))
            self._text(f"data/{name}/{table}", "".join(lines))
        return self.root / "data" / name

    def emilia(self, name, clips):
        pairs = zip(self._audio("wavs", clips), clips, strict=True)
        rows = ({"id": c.name, "wav": x, "text": c.text, "speaker": c.speaker} for x, c in pairs)
        return self._text(f"{name}/EN_B00000.jsonl", json_lines(rows))

    def lhotse(self, name, clips):
        cuts = []
        for path, c in zip(self._audio("wavs", clips), clips, strict=True):
            recording = {
                "id": c.name,
                "sources": [{"type": "file", "channels": [0], "source": path}],
            }
            said = {"id": c.name, "start": 0, "duration": 0.1, "text": c.text, "speaker": c.speaker}
            cuts.append({"id": c.name, "recording": recording, "supervisions": [said]})
        return self._text(f"x_cuts_{name}.jsonl", json_lines(cuts))

    def gigaspeech(self, name, clips):
        audios = []
        for path, c in zip(self._audio("wavs", clips), clips, strict=True):
            said = {"sid": c.name, "begin_time": 0, "end_time": 0.1, "text_tn": c.text}
            audios.append(
                {"aid": c.speaker, "path": path, "segments": [said | {"subsets": ["{XL}"]}]}
            )
        return self._text(f"{name}/GigaSpeech.json", json.dumps({"audios": audios}, indent=1))


def sound(clip):
    """Each clip has a level of its own."""
    return wav((1 + sum(clip.name.encode()) % 800) / 1000)


FORMATS = [name for name in vars(Corpus) if not name.startswith("_") and name != "style"]
