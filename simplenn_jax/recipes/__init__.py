"""The rules of `auto`: from the data, the budget and the machine to a `Config`."""
