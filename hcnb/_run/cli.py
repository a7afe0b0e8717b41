"""The `hcnb` command."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hcnb import __version__, _files
from hcnb._checks import one_line, probability
from hcnb._files import atomic_write

_INTERRUPTED = 130  # the exit status that a shell gives after Ctrl-C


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

    ask.add_argument("count", metavar="COUNT", type=_count, help="how many ids")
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
        message = "hcnb: interrupted"
        if arguments.command == "run":
            message += "; the same command resumes from the cache"
        print(message, file=sys.stderr)
        return _INTERRUPTED


def _act(arguments: argparse.Namespace) -> int:
    if arguments.command == "copy":
        _copy_shipped(arguments.folder.expanduser())
        return 0
    if arguments.command == "audit":
        return _audit(arguments)
    return _run_notebooks(arguments)


def _run_notebooks(arguments: argparse.Namespace) -> int:
    from hcnb._run import notebooks, plan, runner  # Dask and Jupyter take seconds to load

    flags = {"output_dir": arguments.out, "data_dir": arguments.data}
    overrides = {name: value for name, value in flags.items() if value is not None}
    checked = plan.read_plan(arguments.params, overrides)
    # An entry of a grid has its notebook as an attribute.
    for name in dict.fromkeys(getattr(entry, "notebook", entry) for entry in checked):
        copy = notebooks.edited_copy(name, Path()) if isinstance(name, str) else None
        if copy:
            note = f"`{name}` is the shipped notebook; to run {copy}, name it by its path"
            print(f"hcnb: {note}", file=sys.stderr)
    if arguments.dry_run:
        runner.list_jobs(checked)
        return 0
    return 0 if runner.run(checked, arguments.workers, arguments.scheduler) else 1


def _audit(given: argparse.Namespace) -> int:
    from hcnb._labels import commands, report

    if given.step == "start":
        print(_start_audit(given))
    elif given.step == "next":
        print(commands.write_batch(given.state, given.count, given.batch))
    elif given.step == "add":
        columns = {"id": given.id, "label": given.label}
        flags = {"correct": given.correct, "unasked": given.unasked}
        print(commands.add(given.state, given.batches, columns, given.classes, **flags))
    elif given.step == "report":
        report.write_page(commands.load(given.state), given.page)
        print(f"Wrote {given.page}.")
    else:
        audit = commands.load(given.state)
        print(report.status(audit, given.json, given.independent_sample))
        if given.check and audit.verdict != "certified":
            return 1
    return 0


def _start_audit(given: argparse.Namespace) -> str:
    from hcnb._labels import commands

    require = list(given.require)
    if given.target is not None:
        require.append(f"error<={probability('target', given.target)}")
    return commands.start(
        given.predictions,
        given.state,
        columns={"id": given.id, "prediction": given.prediction, "confidence": given.confidence},
        by=given.by,
        known=given.known,
        label_column=given.label,
        classes=given.classes,
        require=require,
        positive=given.positive,
        delta=given.delta,
        seed=given.seed,
    )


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
