"""The recommender that makes a user's vector from the items in their history."""
