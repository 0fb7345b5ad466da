"""Outside models that align and score speech. The only package that imports torch."""
