"""Plots, the HTML summary and the report of a fit."""
