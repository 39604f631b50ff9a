"""What every package needs: errors, options, pytree helpers, compiling and the machine."""
