"""Gauss-Newton products and Kronecker factors."""
