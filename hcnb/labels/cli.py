"""The arguments of `hcnb audit`, and the step that each one asks for."""

import argparse
from pathlib import Path

from hcnb.plumbing.checks import count_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True)

    def step(name: str, text: str) -> argparse.ArgumentParser:
        return steps.add_parser(name, allow_abbrev=False, help=text, description=text)

    start = step("start", "begin an audit of a frozen model's predictions")
    ask = step("next", "write the next ids to label")
    add = step("add", "take labelled batches, and print the status")
    status = step("status", "print the bounds and the verdict")
    report = step("report", "write one HTML page for a reviewer")

    text = "a .xlsx or CSV file with the columns id, prediction and confidence"
    start.add_argument("predictions", metavar="PREDICTIONS", type=Path, help=text)
    for each in start, ask, add, status, report:
        each.add_argument("state", metavar="STATE", type=Path, help="the audit's JSON file")

    text = "what to certify: 'error<=0.05', 'precision>=0.8', 'recall>=0.7', 'f1>=0.75' or "
    text += "'fpr<=0.01', in quotes and with your own target; repeat it for more"
    start.add_argument("--require", metavar="TEXT", action="append", default=[], help=text)
    start.add_argument("--target", metavar="T", type=float, help="short for --require 'error<=T'")
    text = "the class that precision, recall, f1 and fpr are about"
    start.add_argument("--positive", metavar="CLASS", help=text)
    text = "a column of groups, in each of which every requirement must hold; repeat it for more"
    start.add_argument("--by", metavar="COL", action="append", default=[], help=text)
    text = "the probability of a wrong verdict (default: 0.05)"
    start.add_argument("--delta", metavar="D", type=float, default=0.05, help=text)
    start.add_argument("--seed", metavar="S", type=int, help="default: a fresh one; never reuse it")
    text = "a file of labels that you already have"
    start.add_argument("--known", metavar="LABELS", type=Path, help=text)

    ask.add_argument("count", metavar="COUNT", type=count_argument, help="how many ids")
    ask.add_argument("batch", metavar="BATCH", type=Path, help="a .xlsx or CSV file to write")

    text = "with the columns id and label; write cannot-label where there is none"
    add.add_argument("batches", metavar="FILE", type=Path, nargs="+", help=text)
    text = "let these labels replace earlier ones; each change is logged"
    add.add_argument("--correct", action="store_true", help=text)
    text = "accept labels for items that were never handed out"
    add.add_argument("--unasked", action="store_true", help=text)

    for each, columns in (
        (start, ("id", "prediction", "confidence", "label")),
        (add, ("id", "label")),
    ):
        text = "a class that the model never predicts; repeat it for more"
        each.add_argument(
            "--class", dest="classes", metavar="NAME", action="append", default=[], help=text
        )
        for column in columns:
            text = f"the column of each {column}, if it has another name"
            each.add_argument(f"--{column}", metavar="COL", help=text)

    status.add_argument("--json", action="store_true", help="print everything as JSON")
    status.add_argument("--check", action="store_true", help="exit with 1 unless it is certified")
    text = "declare that the pool is an independent sample which played no part in training or "
    text += "choosing the model, and also bound the error on unseen data"
    status.add_argument("--independent-sample", action="store_true", help=text)
    report.add_argument("page", metavar="REPORT.html", type=Path, help="the page to write")


def act(given: argparse.Namespace) -> int:
    """Take the step that was asked for, and return the exit status."""
    from hcnb.labels import commands  # it loads pandas, which the other commands are spared

    steps = {
        "start": commands.start,
        "next": commands.write_batch,
        "add": commands.add,
        "status": commands.status,
        "report": commands.write_report,
    }
    return steps[given.step](given)
