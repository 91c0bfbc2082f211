"""Where batches are fetched: on the loop's thread, in workers or in threads."""
