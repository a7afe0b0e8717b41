"""Every measured number in the README and the report comes from outputs/."""

import json
import math
import re
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

from hcnb.bounds import Constants

ROOT = Path(__file__).parents[1]
OUTPUTS = ROOT / "outputs"
# The paper's own values, our settings, and Python's version.
NOT_MEASURED = {"0.49", "0.51", "0.56", "0.145", "0.154", "0.207", "0.0001", "0.05", "3.11"}
NOT_MEASURED |= {"0.01", "0.03"}  # what the reading predicts of the paper's figure


def text_of(page):
    """On one line, and without the targets of its links."""
    return " ".join(re.sub(r"\]\([^)]*\)", "]", (ROOT / page).read_text("utf-8")).split())


def up(bound, places):
    return f"{math.ceil(bound * 10**places) / 10**places:.{places}f}"


def measurements(pattern):
    files = sorted((OUTPUTS / "records").glob(pattern))
    return [json.loads(file.read_text())["measurements"] for file in files]


def results(pattern):
    files = (OUTPUTS / "results").glob(pattern)
    return pd.DataFrame(json.loads(file.read_text()) for file in files)


def claim(pattern):
    return re.search(pattern, (OUTPUTS / "claims.md").read_text("utf-8")).groups()


def floor(points):
    """With the paper's 7,000 draws, as delta nears 1. It is rounded down."""
    return f"{math.floor(100 * (math.log(2 * points**2) / 14000) ** 0.25) / 100:.2f}"


@cache
def audited(labels, rule="margin"):
    runs = [run for each in measurements("*budgets-shifted*") for run in each["rows"]]
    return pd.DataFrame(runs).groupby(["rule", "labels"]).mean_bound.mean()[rule, labels]


def mnist_rows():
    columns = ["eer", "bound_1", "bound_2", "direct"]
    for labels, row in results("mnist_*").groupby("m")[columns].mean().iterrows():
        assert up(row.bound_1, 3) == up(row.bound_2, 3)
        yield f"| {labels:,} | {row.eer:.3f} | {up(row.bound_2, 3)} | {up(row.direct, 3)} |"


def cifar_rows():
    columns = ["eer", "bound_1", "bound_2", "direct"]
    for labels, row in results("cifar100_*").groupby("m")[columns].mean().iterrows():
        bounds = " | ".join(up(bound, 3) for bound in row[columns[1:]])
        yield f"| {labels:,} | {row.eer:.3f} | {bounds} |"


def reading_rows():
    """The report's closed form, apart from the notebook's own code for it."""
    for labels, loss, reported in (500, 0.49, (0.51, 0.56)), (30_000, None, (0.145, 0.154)):
        runs = results(f"mnist_*_labels{labels}_*")
        norms = loss or pd.DataFrame(list(runs.coreset))["norm"]
        first = (norms**2 + runs.epsilon / 2) ** 0.5
        constants = [
            Constants(*map(each.get, ("sigma", "eta", "etabar", "r"))) for each in runs.constants
        ]
        second = first + [each.rate(labels) ** 0.5 for each in constants]
        yield f"| I | {reported[0]} | {first.mean():.3f} |"
        yield f"| II | {reported[1]} | {second.mean():.3f} |"


def report_phrases():
    (causes,) = measurements("*labels500_*causes.json")
    collapsed = [row["error"] for row in causes["rows"] if "logits" in row["loss"]][-1]
    networks = results("[mcp]*_*draws7000*")
    shares = [audited(n, "coreset") / audited(n, "control") for n in (500, 3000, 10_000, 30_000)]
    gaps = networks.eer - [network["error"] for network in networks.network]
    return [
        *mnist_rows(),
        *cifar_rows(),
        *reading_rows(),
        f"{audited(3000, 'coreset') / audited(3000, 'random'):.2f} of the bound from random labels",
        f"is {min(shares):.2f} to {max(shares):.2f} times the control's",
        f"always within {up(gaps.abs().max(), 3)} of the error",
        f"above {floor(70_000)} on all 70,000 digits",
        f"test digits alone it is above {floor(10_000)}",
        "falls from {} to {} when".format(
            *claim(r"J = 56,000, bound II goes from (\S+) to ([\d.]+\d)")
        ),
        f"its error is {collapsed:.4f}",
        "got {} from 55,000 labels".format(*claim(r"our variant of it gives (\S+) from 55,000")),
        "binomial bound is {}".format(*claim(r"a held-out set gives ([\d.]+\d)")),
        "gives {} with our learner".format(*claim(r"Pick-to-Learn gives ([\d.]+\d)")),
        f"is {up(audited(500), 3)} from 500 labels, {up(audited(3000), 3)} from 3,000, "
        f"and {up(audited(10_000), 4)} from 10,000",
    ]


def readme_phrases():
    return [
        f"cannot go below {floor(10_000)}",
        f"3,000 labels in all certify an error of {up(audited(3000), 3)}",
    ]


@pytest.mark.parametrize(
    "page, phrases", [("README.md", readme_phrases), ("docs/report.md", report_phrases)]
)
def test_each_measured_number_is_the_one_in_the_outputs(page, phrases):
    text = text_of(page)
    for phrase in phrases():
        assert phrase in text
        text = text.replace(phrase, "")
    assert set(re.findall(r"\d+\.\d+", text)) <= NOT_MEASURED


@pytest.mark.parametrize("labels", [500, 3000, 10_000, 30_000])
def test_the_manuals_table_of_rules_follows_from_the_records(labels):
    bounds = [up(audited(labels, rule), 4) for rule in ("margin", "coreset", "control", "random")]
    assert f"| {' | '.join(bounds)} |" in text_of("docs/labelling.md")


def test_the_readme_counts_the_seeds_and_the_numbers_that_fail():
    def seeds(pattern):
        count = len({settings["seed"] for settings in results(pattern).settings})
        return ["one", "two", "three"][count - 1]

    text = text_of("README.md")
    for pattern in "mnist_*", "cifar100_*":
        assert f"Figure 1 has {seeds(pattern)} seeds on each data set" in text
    assert f"The pretrained network and most ablations have {seeds('pretrained_*')} seed" in text
    page = (OUTPUTS / "claims.md").read_text("utf-8")
    verdicts = re.findall(r"^\| MNIST: [\w ]+ is [\d.]+ at [^|]* \| ([^|]+) \|", page, re.M)
    assert verdicts == ["does not"] * 5 and "none of its five MNIST numbers reproduces" in text
