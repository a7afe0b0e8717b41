"""The `hcnb` command."""

import argparse
import sys
from collections.abc import Sequence

from hcnb import __version__
from hcnb._suite import plan, runner


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hcnb", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hcnb {__version__}")
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run", allow_abbrev=False, help="run the notebooks with papermill and redraw the figures"
    )
    names = ", ".join(plan.shipped_names())
    run.add_argument("params", metavar="PARAMS", help=f"a YAML file, or a shipped name: {names}")
    run.add_argument("--out", metavar="DIR", help="where everything is written (default: outputs)")
    run.add_argument("--data", metavar="DIR", help="where the data is (default: $HCNB_DATA)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    flags = {"output_dir": arguments.out, "data_dir": arguments.data}
    overrides = {name: value for name, value in flags.items() if value is not None}
    try:
        runner.run(plan.read_plan(arguments.params, overrides))
    except (ValueError, OSError, runner.JobError) as error:
        print(f"hcnb: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hcnb: interrupted; the same command resumes from the cache", file=sys.stderr)
        return 130
    return 0
