"""The loss matrix of a posterior, made fast: its draws, the screen, and the linear model.

`losses.py` is the entry. Its plain method evaluates every point on every draw.
"""
