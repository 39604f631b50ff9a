"""The one settings value, the one loop, and the function that builds it within a memory plan."""
