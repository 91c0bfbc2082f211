"""The objects that some code can reach, and the cells and stores in them that hold state."""
