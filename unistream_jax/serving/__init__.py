"""What the systems' sessions share: pools, slots and inference weights."""
