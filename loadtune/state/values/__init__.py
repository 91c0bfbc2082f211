"""Single values: what kind each is, where its memory lies, and its digests."""
