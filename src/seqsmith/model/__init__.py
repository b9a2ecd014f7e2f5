"""The Transformer. It knows no task and no file."""
