"""The model protocol, its implementations, and the sites where weights enter linearly."""
