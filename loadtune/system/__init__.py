"""The machine, its processes and the parts of torch that sit closest to them."""
