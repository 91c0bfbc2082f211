"""From the screen's evidence to hazards."""
