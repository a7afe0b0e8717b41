from types import SimpleNamespace

from hcnb.run.notebooks import read_notebook


def definitions(notebook, tag, **libraries):
    """What a notebook's cells with that tag define."""
    for cell in read_notebook(notebook).cells:
        if tag in cell.metadata.get("tags", ()):
            exec(cell.source, libraries)
    return SimpleNamespace(**libraries)
