"""Makes the user's samples with less work and the same bits, leaving their objects as they are."""
