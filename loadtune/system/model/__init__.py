"""What loadtune does to a model, and to the threads that run it."""
