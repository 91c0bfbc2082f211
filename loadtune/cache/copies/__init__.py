"""Serves the files that workers read from slow storage out of local copies."""
