"""Record shards, packing, augmentation and Grain streams, which all systems share."""
