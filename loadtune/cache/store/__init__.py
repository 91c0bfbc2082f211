"""Where cached bytes are kept, and how many there may be."""
