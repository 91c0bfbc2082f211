"""Finds or stores the result of one decoder call, and counts whether that pays."""
