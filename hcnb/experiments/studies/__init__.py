"""Studies. Start at table.py, which lists them. docs/contributing.md says how to add one."""
