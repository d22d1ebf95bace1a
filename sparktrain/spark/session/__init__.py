"""What a classic or a Connect session is asked for."""
