"""Flax and Equinox modules as models. A library is imported only when one of its modules is given."""
