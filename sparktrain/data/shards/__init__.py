"""Dealing rows to workers, and keeping them on disk."""
