"""What a network's outputs mean, with one file for each task."""
