"""Private. From a loss matrix to its bounds, in NumPy and SciPy."""
