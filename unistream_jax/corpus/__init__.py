"""From a corpus to labelled shards, part by part, on any number of hosts."""
