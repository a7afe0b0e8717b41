"""Private. The `hcnb` command: parameter files, jobs, the Dask runner and the kernels."""
