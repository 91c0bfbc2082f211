"""The sample cache: it makes the user's samples with less work and the same bits."""
