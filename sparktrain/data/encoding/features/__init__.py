"""One class for each type of column."""
