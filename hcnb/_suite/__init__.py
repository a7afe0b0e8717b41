"""Private. What the notebooks and `hcnb run` need: parameters, data, storage and figures."""
