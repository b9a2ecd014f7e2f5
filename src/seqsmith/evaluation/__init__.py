"""Measures of a model: the likelihood that it gives a text, and BLEU and chrF of its translations."""
