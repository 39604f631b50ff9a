"""The stages that every door calls in turn: load, resolve, minimise and finish."""
