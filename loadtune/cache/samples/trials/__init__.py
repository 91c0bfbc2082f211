"""The cache trial: finds out, on copies of a dataset, whether and how the sample cache fits."""
