"""Callbacks that send the figures of a fit to experiment trackers."""
