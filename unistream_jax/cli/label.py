"""The command `unistream label`."""

from dataclasses import dataclass, fields

from tyro.conf import Positional

from unistream_jax.locations import locate


@dataclass(frozen=True, kw_only=True)
class LabelData:
    """Vote on transcripts, merge word timestamps and filter. Run it again to resume."""

    data: Positional[str]
    """A folder made by `unistream prepare`. It stays as it is."""
    out: str
    """A new folder for the labelled data set, with its report.html."""
    hypotheses: tuple[str, ...] = ()
    """Two ASR systems that vote with each transcript: Whisper or wav2vec2 models, or files of
    JSON lines, `id words` or CTM."""
    times: tuple[str, ...] = ("facebook/wav2vec2-base-960h",)
    """The sources of word timestamps: Whisper or wav2vec2 models, an aligner trained here, CTM
    files, folders of TextGrids, or "stored"."""
    reference: str = ""
    """A data set with true word timestamps, on which each source's weight and bias are fitted."""
    language: str = ""
    """The language of utterances whose corpus names none, such as de. It decides how numbers are
    spelled out."""
    min_seconds: float | None = None
    """Drop utterances shorter than this many seconds; by default, 0.3."""
    max_seconds: float | None = None
    """Drop utterances longer than this many seconds; by default, 60."""
    max_disputed: float | None = None
    """Drop utterances in which the vote finds no majority for more than this share of the words;
    by default, 0.1."""
    min_score: float | None = None
    """Drop utterances whose alignment score, from 0 to 1, is below this, since their transcript
    is probably wrong. By default, each aligner has its own threshold."""
    max_block_frames: int | None = None
    """Drop utterances in which a TTS block of two words, with its pause, lasts more than this
    many frames (7.5 a second); by default, 32."""
    max_block_words: int | None = None
    """Drop utterances in which an ASR block holds more than this many words; by default, 32."""
    jobs: int | None = None
    """The number of records to decode at once; by default, one for each core."""

    def run(self) -> None:
        from unistream_jax.corpus import label_report
        from unistream_jax.corpus.label import Labelling, label
        from unistream_jax.corpus.labeller import Filters
        from unistream_jax.data.shards import DataSet
        from unistream_jax.torch_models.device import share_gpu_with_pytorch

        share_gpu_with_pytorch()
        given = {field.name: getattr(self, field.name) for field in fields(Filters)}
        filters = Filters(**{name: value for name, value in given.items() if value is not None})
        settings = Labelling(self.hypotheses, self.times, self.reference, filters, self.language)
        out = locate(self.out)
        label(DataSet(self.data), out, settings, self.jobs)
        for split, outcome, utterances, hours in label_report.outcomes(out):
            print(f"{split}: {utterances} utterances, {hours:.3f} h: {outcome}")
        print(out / label_report.REPORT)
