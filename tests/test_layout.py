"""Imports go one way, so that each layer can be read without those above it."""

import re

import pytest

from hcnb.plumbing import files

BOUNDS = (
    "bounds certificate concentration coreset distributions geometry holdout matrix tiny uniform"
)
LAYERS = [
    ["plumbing"],
    BOUNDS.split(),
    ["models"],
    ["hessian", "posterior"],
    ["sampling"],
    ["certification", "labels"],
    ["experiments"],
    ["loading", "run"],
    ["cli"],
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
PARTS = sorted(part for part in files.SHIPPED.glob("hcnb/[a-z]*") if part.suffix in ("", ".py"))


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.stem)
def test_no_part_imports_one_above_it(part):
    sources = [part] if part.suffix == ".py" else part.rglob("*.py")
    code = "".join(source.read_text("utf-8") for source in sources)
    imported = re.findall(r"^ *(?:from|import) hcnb(?:\.| import )([a-z]\w*)", code, re.M)
    assert [name for name in imported if HEIGHT[name] > HEIGHT[part.stem]] == []
