"""Corpus work in shards, on a process pool or a cluster: `split` and `mask`."""
