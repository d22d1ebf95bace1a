"""Each user's best items, and each item's most similar ones."""
