"""A trained model at work: search, caches, engines, and the loaded model."""
