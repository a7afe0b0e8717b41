"""Private. Bounds on a classifier's error from a few fresh labels, in NumPy and SciPy."""
