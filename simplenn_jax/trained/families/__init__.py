"""One file for each family of published networks, which builds it from our layers."""
