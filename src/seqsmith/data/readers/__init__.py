"""A reader for each kind of file. Every reader yields records, one for each line, pair or document."""
