"""What workers do in a round, how their results merge, and what is committed."""
