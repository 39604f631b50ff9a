"""Checking and timing an accelerator."""
