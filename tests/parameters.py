from hcnb.run.plan import read_plan


def params_of(file, notebook, **overrides):
    """The checked parameters that a parameter file, or a shipped name, gives to one notebook."""
    (job,) = (job for job in read_plan(str(file), overrides) if job.notebook.name == notebook)
    return job.params
