"""The drop-in DataLoader."""
