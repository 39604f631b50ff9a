"""The objective and its derivatives, summed over chunks and devices."""
