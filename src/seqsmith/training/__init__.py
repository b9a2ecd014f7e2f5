"""From a request to a finished run folder: planning, the trainer, validation, resuming and continuing."""
