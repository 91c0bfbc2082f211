"""Times a real job, checks its dataset in the background, and makes its record."""
