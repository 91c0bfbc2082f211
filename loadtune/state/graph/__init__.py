"""The objects that some code can reach, and the places in them that hold state."""
