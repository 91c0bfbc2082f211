"""Plain data shared by every layer, and its JSON format. No torch."""
