"""Models of Hugging Face, CTranslate2 and Marian: reading them, writing them, and checking what was written."""
