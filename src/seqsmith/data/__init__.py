"""The token store, and which examples make each update."""
