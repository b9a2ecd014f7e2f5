"""Functions of strings: finding sentences and words."""
