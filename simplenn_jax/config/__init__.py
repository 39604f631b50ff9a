"""Every option, in groups. Nothing here imports JAX or NumPy."""
