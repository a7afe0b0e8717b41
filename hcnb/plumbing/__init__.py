"""What every part needs: checks of arguments, files, progress bars and pandas' indexes.

It imports nothing else from hcnb.
"""
