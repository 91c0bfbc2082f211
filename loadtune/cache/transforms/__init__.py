"""Finds where a dataset's transforms can be cut into a cached part and a random one."""
