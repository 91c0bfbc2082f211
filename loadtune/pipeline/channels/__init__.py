"""How a batch crosses from a worker to the loop's process."""
