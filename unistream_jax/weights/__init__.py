"""The model folder, and the import and export of other libraries' checkpoints."""
