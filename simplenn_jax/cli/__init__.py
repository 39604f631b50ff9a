"""The command line: parsing and printing. JAX loads inside each command, so that --help is quick."""
