"""An add-on that is not in the paper: bounds on a model's error from few true labels.

It has the audits, the labelling of a pool, their files, and the command `hcnb audit`.
It needs no torch.
"""
