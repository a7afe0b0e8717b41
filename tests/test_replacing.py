"""We replace only our own file, of the same kind, and never if a label or a plan would be lost."""

import numpy as np
import pytest
import torch

import hcnb
from hcnb import cli

KINDS = ["certificate", "plan", "audit", "batch", "report"]


def make_audit(seed, **options):
    audit = hcnb.ClassifierAudit(["a", "b"] * 10, np.ones(20), seed=seed, **options)
    audit.add(dict.fromkeys(audit.next(3), "a"))
    return audit


@pytest.fixture
def write(tmp_path, capsys):
    def command(*words):
        if cli.main(["audit", *map(str, words)]):
            raise ValueError(capsys.readouterr().err)

    def write(kind, file, seed):
        state = tmp_path / "state"
        state.unlink(missing_ok=True)
        audit = make_audit(seed, path=state)
        data = torch.eye(2), [0, 1]
        if kind == "certificate":
            hcnb.certify(torch.nn.Linear(2, 2), data, data, sigma=0).to_json(file)
        elif kind == "plan":
            hcnb.plan_audit(range(20), 5, seed=seed).to_json(file)
        elif kind == "audit":
            audit.to_json(file)
        elif kind == "batch":
            command("next", state, 5, file)
        elif kind == "report":
            command("report", state, file)
        else:
            file.write_text(kind)

    return write


MINE = ["<!DOCTYPE html><title>My page</title>", '{"format": "mine"}', "id,label\n1,b\n2,b\n"]


@pytest.mark.parametrize("old", [*KINDS, *MINE])
def test_what_may_be_replaced(old, write, tmp_path):
    write(old, file := tmp_path / "file.html", seed=0)
    before = file.read_bytes()
    for new in KINDS:
        file.write_bytes(before)
        if old == new and new not in ("plan", "audit"):
            write(new, file, seed=1)
            assert file.read_bytes() != before
        else:
            with pytest.raises(ValueError, match="choose a new name"):
                write(new, file, seed=1)
            assert file.read_bytes() == before, new


def test_a_loaded_classifier_audit_refuses_labels_that_it_would_not_save(tmp_path):
    make_audit(0, path=(file := tmp_path / "audit.json"))
    loaded = hcnb.load(file)
    (item,) = loaded.next(1)
    for change in (loaded.add, {item: "a"}), (loaded.skip, [item]):
        with pytest.raises(ValueError, match=r"ClassifierAudit\.open"):
            change[0](change[1])
    copy = hcnb.load(loaded.to_json())
    copy.add({item: "a"})
    assert (copy.labels, loaded.labels, hcnb.load(file).labels) == (4, 3, 3)
