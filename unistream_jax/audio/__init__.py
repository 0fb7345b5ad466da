"""Audio files, resampling, log-mel frames, loudness and phase reconstruction."""
