"""CycleCodec: content codes and a speaker vector, kept apart by swapping speakers and back."""
