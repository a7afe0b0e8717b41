"""The arguments of `hcnb audit`, and the step that each one asks for."""

import argparse
from pathlib import Path

from hcnb.plumbing.checks import count_argument
from hcnb.plumbing.text import read_number


def _number(text: str) -> float:
    number = read_number(text)
    if number is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0.05 or 5%")
    return float(number)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True)

    def step(name: str, text: str) -> argparse.ArgumentParser:
        return steps.add_parser(name, allow_abbrev=False, help=text, description=text)

    start = step("start", "begin an audit of a frozen model's predictions")
    ask = step("next", "write the next ids to label")
    add = step("add", "take labelled batches, and print the status")
    status = step("status", "print the bounds and the verdict")
    report = step("report", "write one HTML page for a reviewer")

    text = "a .xlsx or CSV file with the columns id, prediction and confidence; or see --score"
    start.add_argument("predictions", metavar="PREDICTIONS", type=Path, help=text)
    for each in start, ask, add, status, report:
        each.add_argument("state", metavar="STATE", type=Path, help="the audit's JSON file")

    text = "what to certify: 'error<=0.05', 'precision>=0.8', 'recall>=0.7', 'f1>=0.75' or "
    text += "'fpr<=0.01', in quotes and with your own target; repeat it for more"
    start.add_argument("--require", metavar="TEXT", action="append", default=[], help=text)
    start.add_argument("--target", metavar="T", type=_number, help="short for --require 'error<=T'")
    text = "the class that precision, recall, f1 and fpr are about"
    start.add_argument("--positive", metavar="CLASS", help=text)
    text = "a column of scores for the positive class, in place of prediction and confidence"
    start.add_argument("--score", metavar="COL", help=text)
    text = "the lowest score that predicts the positive class (default: 0.5)"
    start.add_argument("--threshold", metavar="T", type=_number, help=text)
    text = "what the report calls the model (default: the name of the predictions file)"
    start.add_argument("--name", metavar="TEXT", help=text)
    text = "a column of groups, in each of which every requirement must hold; repeat it for more"
    start.add_argument("--by", metavar="COL", action="append", default=[], help=text)
    text = "the probability of a wrong verdict (default: 0.05)"
    start.add_argument("--delta", metavar="D", type=_number, default=0.05, help=text)
    start.add_argument("--seed", metavar="S", type=int, help="default: a fresh one; never reuse it")
    text = "a file of labels that you already have"
    start.add_argument("--known", metavar="LABELS", type=Path, help=text)

    ask.add_argument("count", metavar="COUNT", type=count_argument, help="how many ids")
    ask.add_argument("batch", metavar="BATCH", type=Path, help="a .xlsx or CSV file to write")

    text = "with the columns id and label; or the .json file of another copy of this audit"
    add.add_argument("batches", metavar="FILE", type=Path, nargs="+", help=text)
    text = "let these labels replace earlier ones; each change is logged"
    add.add_argument("--correct", action="store_true", help=text)
    text = "accept labels for items that were never handed out"
    add.add_argument("--unasked", action="store_true", help=text)

    for each, columns in (
        (start, ("id", "prediction", "confidence", "label")),
        (add, ("id", "label")),
    ):
        text = "a class that the model never predicts; or with --score, the class of low scores"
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
    text = "what the page calls the model (default: the name that start gave it)"
    report.add_argument("--name", metavar="TEXT", help=text)


def act(given: argparse.Namespace) -> int:
    """Take the step that was asked for, and return the exit status."""
    from hcnb.labels import commands  # it loads pandas, which the other commands are spared

    steps = {
        "start": commands.start,
        "next": commands.write_batch,
        "add": commands.add,
        "status": commands.print_status,
        "report": commands.write_report,
    }
    return steps[given.step](given)
