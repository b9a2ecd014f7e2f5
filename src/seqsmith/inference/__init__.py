"""Search and scoring over token ids."""
