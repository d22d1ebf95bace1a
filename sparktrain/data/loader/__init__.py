"""Cutting rows into minibatches."""
