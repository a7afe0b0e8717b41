"""`hcnb run`: notebooks as papermill jobs on a Dask cluster. Nothing here loads torch."""
