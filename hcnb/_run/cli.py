"""The `hcnb` command."""

import argparse
import json
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hcnb import __version__, _files
from hcnb._checks import one_line
from hcnb._files import atomic_write


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hcnb", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hcnb {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", allow_abbrev=False, help="run the notebooks with papermill and redraw the figures"
    )
    names = ", ".join(_files.shipped_names())
    run.add_argument("params", metavar="PARAMS", help=f"a YAML file, or a shipped name: {names}")
    run.add_argument("--out", metavar="DIR", help="where everything is written (default: outputs)")
    run.add_argument("--data", metavar="DIR", help="where the data is (default: $HCNB_DATA)")
    where = run.add_mutually_exclusive_group()
    where.add_argument(
        "--workers", metavar="N", type=_count, help="jobs at once (default: one for each core)"
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask cluster")
    run.add_argument("--dry-run", action="store_true", help="list the jobs, and run nothing")
    copy = commands.add_parser(
        "copy", allow_abbrev=False, help="copy the notebooks and parameter files out, to edit them"
    )
    copy.add_argument("folder", metavar="DIR", type=Path, help="existing files are kept")
    _add_audit(commands.add_parser("audit", help="bound a model's error from a few labels"))
    return parser


def _add_audit(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True)
    start, ask, add, status = (
        steps.add_parser(name, allow_abbrev=False, help=text, description=text)
        for name, text in {
            "start": "begin an audit of a frozen model's predictions",
            "next": "write the next ids to label",
            "add": "take a labelled batch, and print the status",
            "status": "print the bounds and the verdict",
        }.items()
    )
    columns = "with the columns id, prediction and confidence"
    start.add_argument("predictions", metavar="PREDICTIONS.csv", type=Path, help=columns)
    for step in start, ask, add, status:
        step.add_argument("state", metavar="STATE.json", type=Path, help="keeps the audit")
    start.add_argument("--target", metavar="T", type=float, help="the error to certify, as 0.05")
    start.add_argument("--delta", metavar="D", type=float, default=0.05, help="default: 0.05")
    start.add_argument("--seed", metavar="S", type=int, help="default: a fresh one; never reuse it")
    start.add_argument("--known", metavar="LABELS.csv", type=Path, help="labels that you have")
    ask.add_argument("count", metavar="COUNT", type=_count)
    for step in ask, add:
        columns = "with the columns id and label; write cannot-label where there is none"
        step.add_argument("batch", metavar="BATCH.csv", type=Path, help=columns)
    for step in start, add:
        text = "a class that the model never predicts; repeat it for more"
        step.add_argument("--class", dest="classes", metavar="NAME", action="append", help=text)
    status.add_argument("--json", action="store_true", help="print the numbers as JSON")
    text = "declare that the pool is an independent sample which played no part in training or "
    text += "choosing the model, and also bound the error on unseen data"
    status.add_argument("--independent-sample", action="store_true", help=text)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with _termination_interrupts():
            return _act(arguments)
    except (ValueError, OSError) as error:
        print(f"hcnb: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = "; the same command resumes from the cache" * (arguments.command == "run")
        print(f"hcnb: interrupted{resumes}", file=sys.stderr)
        return 130


def _act(arguments: argparse.Namespace) -> int:
    if arguments.command == "copy":
        _copy_shipped(arguments.folder.expanduser())
        return 0
    if arguments.command == "audit":
        print(_audit(arguments))
        return 0
    from hcnb._run import notebooks, plan, runner  # Dask and Jupyter take seconds to load

    flags = {"output_dir": arguments.out, "data_dir": arguments.data}
    overrides = {name: value for name, value in flags.items() if value is not None}
    checked = plan.read_plan(arguments.params, overrides)
    for name in checked:
        if isinstance(name, str) and (copy := notebooks.edited_copy(name, Path())):
            note = f"`{name}` is the shipped notebook; to run {copy}, name it by its path"
            print(f"hcnb: {note}", file=sys.stderr)
    if arguments.dry_run:
        runner.list_jobs(checked)
        return 0
    return 0 if runner.run(checked, arguments.workers, arguments.scheduler) else 1


def _audit(given: argparse.Namespace) -> str:
    from hcnb._labels import spreadsheets

    if given.step == "start":
        settings = {name: getattr(given, name) for name in ("target", "delta", "seed")}
        files = given.predictions, given.state, given.known
        return spreadsheets.start(*files, given.classes or (), **settings)
    if given.step == "next":
        count = spreadsheets.write_batch(given.state, given.count, given.batch)
        return f"Wrote {count:,} ids to {given.batch}."
    if given.step == "add":
        return spreadsheets.add(given.state, given.batch, given.classes or ())
    audit = spreadsheets.load(given.state)
    names = "upper", "lower", "labels", "verdict", "labels_needed"
    numbers, text = {name: getattr(audit, name) for name in names}, str(audit)
    if given.independent_sample:
        unseen = audit.holdout_bound(independent_sample=True)
        numbers["unseen_upper"], text = unseen.upper, f"{text}\nAs a separate claim: {unseen}"
    return json.dumps(numbers) if given.json else text


@contextmanager
def _termination_interrupts() -> Iterator[None]:
    """A batch system's SIGTERM closes the cluster as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _copy_shipped(folder: Path) -> None:
    """A file that is already there is kept: it may hold the user's edits."""
    for source in sorted([*_files.NOTEBOOKS.glob("*.ipynb"), *_files.PARAMS.glob("*.yaml")]):
        target = folder / source.relative_to(_files.SHIPPED)
        if target.exists():
            print(f"kept   {target}")
            continue
        with atomic_write(target) as file:
            file.write(source.read_bytes())
        print(f"copied {target}")
