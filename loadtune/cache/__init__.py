"""What is remembered instead of being made again, and where it is kept."""
