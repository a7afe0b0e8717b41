"""What made a record: the software, its commit and the processor."""

import json
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import torch

from hcnb.models.runtime import environment
from hcnb.plumbing import files


def provenance(device: torch.device) -> dict[str, str]:
    return environment(device) | {"commit": _commit(), "processor": _processor()}


@cache
def _commit() -> str:
    """Of a checkout, or of an install from a git URL. A wheel does not know its commit."""
    if (files.SHIPPED / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            is_edited = _git("status", "--porcelain", "hcnb", "notebooks")
            return _git("rev-parse", "HEAD") + (", edited" if is_edited else "")
    with suppress(ImportError, KeyError):
        origin = json.loads(distribution("hcnb").read_text("direct_url.json") or "{}")
        return origin["vcs_info"]["commit_id"]
    return "unknown"


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(files.SHIPPED), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@cache
def _processor() -> str:
    """A virtual machine may give a name as vague as "AMD EPYC", so the numbers are added."""
    with suppress(OSError, KeyError):
        facts = dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()
