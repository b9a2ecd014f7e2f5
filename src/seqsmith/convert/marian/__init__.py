"""Marian's models and the files beside them."""
