"""Models: what the user asks for, and the live networks that compute it."""
