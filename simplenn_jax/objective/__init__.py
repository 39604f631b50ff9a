"""The function that is minimised, and the one sum over chunks and devices."""
