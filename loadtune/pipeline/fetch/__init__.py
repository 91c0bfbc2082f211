"""From a request to a batch."""
