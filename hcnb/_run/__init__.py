"""Private. The `hcnb` command: parameter files, jobs, the runner, its kernels, and `compare`."""
