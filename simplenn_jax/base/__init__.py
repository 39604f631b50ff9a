"""What every package needs: errors, pytree helpers, compiling and the machine."""
