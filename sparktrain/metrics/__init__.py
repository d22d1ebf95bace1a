"""Metrics whose totals merge across partitions."""
