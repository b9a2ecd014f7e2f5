"""From the user's files to batches: readers, the audit, the token store, transforms and the sampler."""
