"""Least squares to high precision: the race, certified problems, and the cost of large ones."""
