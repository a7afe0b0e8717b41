"""A model's file with one column of scores, and the groups and numbers in such a file."""

import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hcnb
from tests.labels.samples import status

SCORES = "id,p\na,0.1\nb,0.5\nc,0.9\n"


@pytest.mark.parametrize(
    "options, threshold, classes",
    [("", 0.5, ["0", "1"]), ("--threshold 20% --positive fraud --class ok", 0.2, ["ok", "fraud"])],
)
def test_scores_give_the_audit_of_their_predictions(options, threshold, classes, audit):
    table = pd.DataFrame({"id": range(300), "p": np.random.default_rng(0).random(300).round(2)})
    table["prediction"] = np.where(table.p >= threshold, classes[1], classes[0])
    table["confidence"] = (table.p - threshold).abs()
    common = "--require recall>=70% --seed 0"
    audit(f"start IN scored --score p {options} {common}", table[["id", "p"]].to_csv())
    audit(f"start IN plain --positive {classes[1]} {common}", table.to_csv())
    assert hcnb.load("scored").next(300) == hcnb.load("plain").next(300)
    score = {"column": "p", "threshold": threshold}
    assert status(audit, "scored") == status(audit, "plain") | {"score": score}


def test_both_classes_are_labels_even_if_one_is_never_predicted(audit):
    audit("start IN other --score p --threshold 0 --target 5%", SCORES)
    audit("add other IN", "id,label\na,0\nb,TRUE\nc,1\n")
    assert status(audit, "other")["upper"] == 1 / 3


@pytest.mark.parametrize(
    "options, content, message",
    [
        ("", SCORES, "use --score"),
        ("--threshold 0.3", SCORES, "--threshold needs --score"),
        ("--score p --confidence p", SCORES, "leave those out"),
        ("--score p --positive fraud", SCORES, "the other with one --class"),
        ("--score p --positive 0", SCORES, "the other with one --class"),
        ("--score p --class ok", SCORES, "--positive"),
        ("--score p --positive a --class b --class c", SCORES, "two classes"),
        ("--score p", SCORES + "d,37\n", "row 5: the score 37.0 is not a probability"),
        ("--score p --threshold 9", "id;p\na;7\nb;1,234\n", "row 3: the score '1,234' may have"),
    ],
)
def test_nothing_about_scores_is_guessed(options, content, message, audit):
    assert message in audit(f"start IN other {options}", content, fails=True)
    assert not Path("other").exists()


@pytest.mark.parametrize("scores", ["1.234;1.234,5;999,9", "1,234;1,234.5;999.9", "1 234;1e4;5%"])
def test_thousands_are_read_by_the_columns_own_marks(scores, audit):
    rows = "".join(f"{name};{score}\n" for name, score in enumerate(scores.split(";")))
    assert "The 2 that are" in audit("start IN other --score p --threshold 1000", f"id;p\n{rows}")


def test_groups_that_differ_in_case_or_in_unicode_form_are_one(audit):
    cities = ["paris", "Paris", "Paris", "Köln", unicodedata.normalize("NFD", "Köln"), "Koln"]
    rows = "".join(f"{name},0.1,{city}\n" for name, city in enumerate(cities))
    printed = audit("start IN other --score p --by city", f"id,p,city\n{rows}")
    assert "Read the group 'paris' as 'Paris'" in printed
    assert [row["group"] for row in status(audit, "other")["table"]] == ["Koln", "Köln", "Paris"]
