"""Views of a record. Nothing here measures."""
