"""The parameter server: each step pulls and pushes only the weights that its rows touch."""
