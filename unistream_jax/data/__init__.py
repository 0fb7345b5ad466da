"""Record shards, sequence layouts, packing and Grain streams."""
