"""Guards for reading that loadtune has moved. The job must not be able to tell."""
