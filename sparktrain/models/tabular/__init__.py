"""The networks for tables: embeddings of numbers and categories, under an ensemble that shares its weights."""
