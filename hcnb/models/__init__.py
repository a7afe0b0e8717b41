"""Other people's models and data: reading them, copying them, and checking them.

Every use of torch's private names is in this folder. It knows nothing of the posterior.
"""
