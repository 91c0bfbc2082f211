"""Child processes: starting, isolating and ending them."""
