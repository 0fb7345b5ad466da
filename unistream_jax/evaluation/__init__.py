"""Evaluation of ASR, TTS, resynthesis and voice conversion, with confidence intervals."""
