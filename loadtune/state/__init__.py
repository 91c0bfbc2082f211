"""The state that reading or a step can reach: finding it, watching it, and keeping it from harm."""
