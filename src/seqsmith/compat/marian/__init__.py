"""marian, marian-decoder and marian-vocab."""
