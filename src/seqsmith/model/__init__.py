"""The Transformer. Nothing here depends on a task or reads a file."""
