"""Predicting and evaluating with a trained model."""
