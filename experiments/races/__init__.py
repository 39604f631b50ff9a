"""Time to an accurate model, beside other solvers and libraries."""
