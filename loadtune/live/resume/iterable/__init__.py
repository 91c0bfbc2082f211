"""Resumes an iterable dataset, from marks that travel with its batches."""
