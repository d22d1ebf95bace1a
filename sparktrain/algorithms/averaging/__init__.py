"""Parameter averaging: workers train apart, and each round commits their mean."""
