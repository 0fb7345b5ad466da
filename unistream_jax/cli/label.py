"""`unistream label`"""

from dataclasses import dataclass, fields

from tyro.conf import Positional

from unistream_jax.locations import locate


@dataclass(frozen=True, kw_only=True)
class LabelData:
    """Vote on transcripts, merge word times and filter. The same command again resumes."""

    data: Positional[str]
    """A folder made by `unistream prepare`. It stays as it is."""
    out: str
    """A new folder for the labelled data set, with its report.html."""
    hypotheses: tuple[str, ...] = ()
    """Two to vote with: Whisper or wav2vec2 models, or files of JSON lines, `id words` or CTM."""
    times: tuple[str, ...] = ("facebook/wav2vec2-base-960h",)
    """Such models, an aligner trained here, CTM files, folders of TextGrids, or "stored"."""
    reference: str = ""
    """A data set with true word times, to fit each source's weight and bias on."""
    language: str = ""
    """Of the utterances whose corpus names none, such as de. It decides how numbers are read."""
    min_seconds: float | None = None
    """This and the next five are the filters; docs/labelling.md has their defaults."""
    max_seconds: float | None = None
    max_disputed: float | None = None
    min_score: float | None = None
    max_block_frames: int | None = None
    max_block_words: int | None = None
    jobs: int | None = None
    """Records to decode at once; by default, one a core."""

    def run(self) -> None:
        from unistream_jax.corpus import label_report
        from unistream_jax.corpus.label import Labelling, label
        from unistream_jax.data.filters import Filters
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
