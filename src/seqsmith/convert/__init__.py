"""Other tools' files. Their names for things stop here."""
