"""From raw columns to features and labels."""
