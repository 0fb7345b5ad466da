"""Finds the speech in a recording by its pitch, so that loudness alone never counts as a voice."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples

Mask = Bool[np.ndarray, " hops"]
PerHop = Float[np.ndarray, " hops"]

_HOP = SAMPLE_RATE // 100
# These lengths are in hops of 10 ms.
_CLICK = 3  # The longest.
_VOWEL = 4  # The shortest.
_MARGIN = 5
_CLOSURE = 10  # The silence of a stop consonant.
_PAUSE = 30  # The longest that is kept.
_CONSONANTS = 35  # The longest cluster.
_OUTBURST = 60  # The longest.
_STEADY = 80  # No voice holds a harmonic for so long. A hum or a whistle does.
_SMOOTHING, _PIECE = 4, 1500

_QUIET = 0.05  # This is relative to the speech's peak.
_SILENT_PEAK = 1e-3  # Only for sound without a pitch.

_RATE, _WINDOW, _FFT = 8000, 320, 512  # Pitch is found at this rate.
_LAGS = slice(2 * _RATE // 500, 2 * _RATE // 60)  # In half samples: pitches of 60 to 500 Hz.
# Rumble is so narrow a band that it would pass for a pitch, unless low frequencies count less.
_WEIGHTS = (1 - 1 / (1 + (np.fft.rfftfreq(_FFT, 1 / _RATE) / 400) ** 4)).astype(np.float32)
_TAPER = np.hanning(_WINDOW).astype(np.float32)
_OVERLAP = np.fft.irfft(np.abs(np.fft.rfft(_TAPER, _FFT)) ** 2, 2 * _FFT)
_VOICED, _CLEARLY_VOICED = 0.45, 0.72  # In periodicity.
_TONE = 0.99  # A beep has more than this share of its power in one peak.


def speech_pieces(samples: Samples, enough_seconds: float) -> list[Samples]:
    """Returns the stretches of speech, each with 50 ms around it, and with loud clicks muted.

    The search ends once its vowels alone last `enough_seconds`, or 10 s if that is more.
    Where nothing has a pitch, as in a whisper, any lasting sound counts as speech.
    """
    if not len(samples):
        return []
    hops = np.pad(samples, (0, -len(samples) % _HOP), "edge").reshape(-1, _HOP)
    peaks = np.ptp(hops, axis=1) / 2
    envelope = np.sort(sliding_window_view(np.pad(peaks, _CLICK), 2 * _CLICK + 1))[:, _CLICK]
    anchors, missing = np.zeros(len(hops), bool), max(enough_seconds, 10) * SAMPLE_RATE / _HOP
    for start in range(0, len(hops), _PIECE):
        seen = slice(max(start - _STEADY, 0), start + _PIECE + _STEADY)
        vowels = _vowels(hops[seen], peaks[seen])[start - seen.start :][:_PIECE]
        anchors[start : start + _PIECE] = vowels
        if (missing := missing - vowels.sum()) <= 0:
            break
    if not anchors.any():
        anchors = _lasting(envelope > _SILENT_PEAK, 2 * _CLOSURE)
    if not anchors.any():
        return []
    anchors = _without_outbursts(anchors, envelope)
    ceiling = 2 * envelope[anchors].max()
    hops[peaks > ceiling] = 0
    speech = _bridged(_around(anchors, envelope, ceiling), _PAUSE)
    return _trimmed(hops.ravel()[: len(samples)], speech)


def _vowels(hops: Float[np.ndarray, "hops samples"], peaks: PerHop) -> Mask:
    """Marks runs of periodic sound, other than beeps and the ring of a knock."""
    decimated = np.einsum("ij->i", hops.reshape(-1, SAMPLE_RATE // _RATE))
    step = len(decimated) // len(hops)
    frames = sliding_window_view(np.pad(decimated, (_WINDOW - step) // 2), _WINDOW)[::step]
    periodicity, purity = _periodicity(frames)
    vowels = _lasting((periodicity > _VOICED) & ~_ringing(peaks), _VOWEL)
    for run in _runs(vowels):
        vowels[run] = np.median(purity[run]) < _TONE and periodicity[run].max() > _CLEARLY_VOICED
    return vowels


def _periodicity(frames: Float[np.ndarray, "hops window"]) -> tuple[PerHop, PerHop]:
    """Returns the autocorrelation at the best pitch, and the highest peak's share of power."""
    spectra = np.fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * _TAPER, _FFT)
    power = spectra.real**2 + spectra.imag**2
    whole = power.sum(axis=1) + 1e-20
    around_peak = power.argmax(axis=1)[:, None] + np.arange(-3, 4)
    purity = np.take_along_axis(power, around_peak.clip(0, _FFT // 2), 1).sum(axis=1) / whole
    power *= _WEIGHTS
    # Boersma's method: the autocorrelation, divided by that of the taper.
    correlation = np.fft.irfft(np.maximum(power - 2 * _steady(power), 0), 2 * _FFT)[:, _LAGS]
    best = (correlation / np.maximum(_OVERLAP[_LAGS] / _OVERLAP[0], 0.5)).max(axis=1)
    return _FFT * best / (power.sum(axis=1) + 1e-20), purity


def _steady(power: Float[np.ndarray, "hops frequencies"]) -> Float[np.ndarray, "hops frequencies"]:
    """Returns the power that each frequency keeps up for `_STEADY` hops on end."""
    padded = np.pad(power, ((0, -len(power) % _SMOOTHING), (0, 0)), "edge")
    coarse = padded.reshape(-1, _SMOOTHING, power.shape[1]).mean(axis=1)
    size = _STEADY // _SMOOTHING
    wide = np.pad(coarse, ((size - 1, size - 1), (0, 0)))
    lowest = sliding_window_view(wide, size, axis=0).min(axis=-1)
    kept = sliding_window_view(lowest, size, axis=0).max(axis=-1)
    return kept.repeat(_SMOOTHING, axis=0)[: len(power)]


def _ringing(peaks: PerHop) -> Mask:
    """Marks sound that starts at once and then only fades, as whatever was struck does."""
    ahead = sliding_window_view(np.pad(peaks, (0, _STEADY + 2)), 3).max(axis=1)
    first, *later = (ahead[shift:][: len(peaks)] for shift in (0, 4, 7, 10))
    fades = np.all(np.array(later) < 0.9 * np.array([first, *later[:-1]]), axis=0)
    before = np.pad(peaks, (1, 0))[:-1]
    ringing = np.zeros(len(peaks), bool)
    for start in np.flatnonzero(fades & (before < first / 4) & (peaks > 0.7 * first)).tolist():
        ring = ahead[start:][:_STEADY]
        rises = np.append(ring > 1.5 * np.minimum.accumulate(ring), True)
        ringing[max(start - 2, 0) : start + rises.argmax() + 1] = True
    return ringing


def _without_outbursts(anchors: Mask, envelope: PerHop) -> Mask:
    """Drops loud coughs and squeaks, whose level would make speech look like silence."""
    kept, usual = anchors.copy(), np.median(envelope[anchors])
    for run in _runs(_bridged(anchors, _PAUSE)):
        if run.stop - run.start <= _OUTBURST and np.median(envelope[run][anchors[run]]) > 5 * usual:
            kept[run] = False
    return kept


def _around(anchors: Mask, envelope: PerHop, ceiling: float) -> Mask:
    """Marks the anchors that are loud enough, and the short sounds that adjoin them."""
    sound = _bridged(envelope > _QUIET * np.quantile(envelope[anchors], 0.95), _CLOSURE)
    for run in _runs(sound & ~anchors):
        sound[run] = run.stop - run.start <= _CONSONANTS and envelope[run].max() <= ceiling
    for run in _runs(sound):
        sound[run] = anchors[run].any()
    return sound


def _trimmed(samples: Samples, speech: Mask) -> list[Samples]:
    """Edges are found to the sample, so that leading silence changes nothing."""
    margin, pieces = _MARGIN * _HOP, []
    spans = [(max(run.start * _HOP - margin, 0), run.stop * _HOP + margin) for run in _runs(speech)]
    peak = max((np.abs(samples[start:stop]).max() for start, stop in spans), default=0)
    for start, stop in spans:
        loud = np.abs(samples[start:stop]) > _QUIET * peak
        if loud.any():
            first, last = start + loud.argmax(), start + len(loud) - loud[::-1].argmax()
            pieces.append(samples[max(first - margin, 0) : last + margin])
    return pieces


def _runs(mask: Mask) -> Iterator[slice]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return map(slice, edges[::2], edges[1::2])


def _lasting(mask: Mask, hops: int) -> Mask:
    lasting = mask.copy()
    for run in _runs(mask):
        lasting[run] = run.stop - run.start >= hops
    return lasting


def _bridged(mask: Mask, hops: int) -> Mask:
    """Fills the gaps of under `hops`."""
    return ~_lasting(~np.pad(mask, hops), hops)[hops:-hops]
