"""What kernels, memory, start-up and kills cost."""
