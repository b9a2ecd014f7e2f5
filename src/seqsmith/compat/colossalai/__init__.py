"""The `split` and `mask` commands, which prepare a corpus in shards as ColossalAI's scripts do."""
