"""The `hcnb` command."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hcnb import __version__, _files
from hcnb._files import atomic_write
from hcnb._run import plan, runner
from hcnb._run.worker import one_line


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hcnb", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hcnb {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", allow_abbrev=False, help="run the notebooks with papermill and redraw the figures"
    )
    names = ", ".join(plan.shipped_names())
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
    return parser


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
        print("hcnb: interrupted; the same command resumes from the cache", file=sys.stderr)
        return 130


def _act(arguments: argparse.Namespace) -> int:
    if arguments.command == "copy":
        _copy_shipped(arguments.folder.expanduser())
        return 0
    flags = {"output_dir": arguments.out, "data_dir": arguments.data}
    overrides = {name: value for name, value in flags.items() if value is not None}
    checked = plan.read_plan(arguments.params, overrides)
    if arguments.dry_run:
        runner.list_jobs(checked)
        return 0
    return 0 if runner.run(checked, arguments.workers, arguments.scheduler) else 1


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
