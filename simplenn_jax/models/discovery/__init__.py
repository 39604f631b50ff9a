"""Finding the convolutions, dense layers, biases and scales of a user's function, from its trace."""
