"""One file for each objective: how examples become batches, and what is measured."""
