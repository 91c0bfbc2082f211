"""Finding the accelerator, and asking it about itself."""
