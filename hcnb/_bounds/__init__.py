"""Private. From a loss matrix to its coreset, bounds and certificate, in NumPy and SciPy."""
