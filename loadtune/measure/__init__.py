"""Times batches and steps, on the host and on a GPU, and reads CPU load and memory."""
