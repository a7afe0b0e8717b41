"""`hcnb run` and `hcnb compare`: from a parameter file to executed notebooks and their records.

`plan.py` reads the file, `parts.py` divides it into jobs, and `runner.py` runs them.
"""
