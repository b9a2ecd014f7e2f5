"""CTranslate2's model folders, and translating with them."""
