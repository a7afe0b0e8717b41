"""The `hcnb` command."""

import argparse
import json
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hcnb import __version__
from hcnb.labels import cli as audit
from hcnb.plumbing import files
from hcnb.plumbing.checks import count_argument, one_line

_INTERRUPTED = 130  # the exit status that a shell gives after Ctrl-C


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hcnb", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hcnb {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, allow_abbrev=False, help=text, description=text)

    run = command("run", "run the notebooks with papermill and redraw the figures")
    names = ", ".join(files.shipped_names())
    run.add_argument("params", metavar="PARAMS", help=f"a YAML file, or a shipped name: {names}")
    text = "where everything is written (default: outputs, or outputs/remake for paper)"
    run.add_argument("--out", metavar="DIR", help=text)
    run.add_argument("--data", metavar="DIR", help="where the data is (default: $HCNB_DATA)")
    text = "run only the parts named like this, such as 'mnist-*'; repeat it for more"
    run.add_argument("--only", metavar="PATTERN", action="append", help=text)
    where = run.add_mutually_exclusive_group()
    text = "jobs at once (default: one for each core)"
    where.add_argument("--workers", metavar="N", type=count_argument, help=text)
    where.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask cluster")
    run.add_argument("--dry-run", action="store_true", help="list the jobs, and run nothing")
    compare = command("compare", "check retrained records against the committed ones")
    compare.add_argument("folder", metavar="DIR", type=Path, help="the --out of `hcnb run paper`")
    copy = command("copy", "copy the notebooks and parameter files out, to edit them")
    copy.add_argument("folder", metavar="DIR", type=Path, help="existing files are kept")
    audit.add_arguments(command("audit", "bound a model's error from a few labels"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    act = {"run": _run, "compare": _compare, "copy": _copy, "audit": audit.act}[given.command]
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a batch system sends
    try:
        return act(given)
    except (ValueError, OSError) as error:
        print(f"hcnb: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        advice = "; the same command resumes" if given.command == "run" else ""
        print(f"hcnb: interrupted{advice}", file=sys.stderr)
        return _INTERRUPTED


def _run(given: argparse.Namespace) -> int:
    # Dask and Jupyter take seconds to load, which the other commands are spared.
    from hcnb.run import notebooks, parts, plan, runner

    flags = {"output_dir": given.out, "data_dir": given.data}
    wholes = plan.read_plan(given.params, {name: flags[name] for name in flags if flags[name]})
    for notebook in dict.fromkeys(job.notebook for job in wholes if not job.notebook.file):
        copy = Path("notebooks", f"{notebook.name}.ipynb")  # where `hcnb copy .` puts it
        with suppress(OSError, ValueError):
            if notebooks.Notebook(copy).code != notebook.code:
                note = f"`{notebook.name}` is the shipped notebook; to run {copy}, name it by path"
                print(f"hcnb: {note}", file=sys.stderr)
    chosen = parts.make_jobs(wholes)
    if given.only:
        chosen = parts.only_matching(chosen, given.only)
    if not given.dry_run:
        return 0 if runner.run(chosen, given.workers, given.scheduler) else 1
    for job in wholes:
        print(f"{job.name}: {json.dumps(job.values, ensure_ascii=False)}")
    for job in chosen:
        print(f"{'recorded' if job.is_recorded else 'to run':>10}  {job.name}")
    print(f"{sum(not job.is_recorded for job in chosen)} of {len(chosen)} jobs would run")
    return 0


def _compare(given: argparse.Namespace) -> int:
    from hcnb.run.compare import compare

    return 0 if compare(given.folder.expanduser()) else 1


def _copy(given: argparse.Namespace) -> int:
    """A file that is already there is kept: it may hold the user's edits."""
    for source in sorted([*files.NOTEBOOKS.glob("*.ipynb"), *files.PARAMS.glob("*.yaml")]):
        target = given.folder.expanduser() / source.relative_to(files.SHIPPED)
        print(f"{'kept  ' if target.exists() else 'copied'} {target}")
        if not target.exists():
            with files.atomic_write(target) as file:
                file.write(source.read_bytes())
    return 0
