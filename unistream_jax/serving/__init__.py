"""What the systems share at inference: loaded models, sessions and continuous batching."""
