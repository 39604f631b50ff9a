"""Reports on a run: its memory before it starts, and its time after it ends."""
