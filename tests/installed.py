"""Install hcnb as a user would, and run it in an empty folder: python -m tests.installed wheel|git

The new environment borrows this one's libraries, which take gigabytes, but not its hcnb.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[1]
PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"


def install(kind, scratch):
    """The environment's folder of commands, and the installed package."""
    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", scratch, ROOT], check=True)
        (source,) = scratch.glob("hcnb-*.whl")
    venv.create(scratch / "venv", symlinks=True)
    commands, (packages,) = scratch / "venv/bin", scratch.glob("venv/lib/*/site-packages")
    subprocess.run(
        [*PIP, "--python", commands / "python", "install", "--no-deps", source], check=True
    )
    # The .pth files of a folder that is added this way are not read, so the checkout stays unseen.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return commands, packages / "hcnb"


def contents(folder):
    files = [f for f in folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts]
    return {file: file.read_bytes() for file in files}


def run_the_manuals_own_experiment(run, folder):
    page = (ROOT / "docs" / "own-experiment.md").read_text("utf-8")
    cells = [*map(nbformat.v4.new_code_cell, re.findall(r"```py\n(.*?)```", page, re.S))]
    cells[0].metadata["tags"] = ["parameters"]
    cells[1].metadata["tags"] = ["sweep"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "my digits.ipynb")
    (folder / "digits.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    command = re.search(r"`(hcnb run \S+)`", page)[1].split()
    assert "7 done" in run(*command, capture_output=True).stdout
    (out,) = folder.glob("outputs/my digits-*")
    assert len([*out.glob("records/*")]) == 6 and (out / "figures" / "figure1.png").exists()
    shown = nbformat.read(out / "executed" / f"{out.name}.ipynb", 4).cells[-1].outputs
    assert "bound II" in str(shown) and "Reusing" in run(*command, capture_output=True).stderr


def run_the_audits_alone(scratch):
    """The manual's two commands, in an environment that borrows nothing."""
    page = (ROOT / "docs" / "few-labels.md").read_text("utf-8")
    venv.create(scratch / "venv", symlinks=True)
    commands = scratch / "venv/bin"
    for line in re.findall("^pip (install .*)", page, re.M):
        words = *PIP, "--python", commands / "python", *line.split(), "--no-warn-conflicts"
        subprocess.run(words, cwd=ROOT, check=True)

    rows = "".join(f"{n},{n % 2},{n},{n % 2}\n" for n in range(50))
    (scratch / "pool.csv").write_text(f"id,prediction,confidence,label\n{rows}")
    for words in [
        "hcnb audit start pool.csv state --require recall>=0.5 --positive 1",
        "hcnb audit next state 50 batch.xlsx",
        "hcnb audit add state batch.xlsx pool.csv",
        "hcnb audit report state report.html",
        "hcnb audit status state --check",
        "python -c __import__('hcnb').Pool(None,9,5).next()",
    ]:
        program, *arguments = words.split()
        subprocess.run([commands / program, *arguments], cwd=scratch, check=True)
    size = sum(file.lstat().st_size for file in (scratch / "venv").rglob("*"))
    print(f"The audits run alone, from {size / 10**6:.0f} MB.")


def main(kind):
    with tempfile.TemporaryDirectory() as name:
        run_the_audits_alone(Path(name))
    with tempfile.TemporaryDirectory() as name:
        commands, package = install(kind, scratch := Path(name))
        (empty := scratch / "an empty folder").mkdir()
        environment = {k: v for k, v in os.environ.items() if k not in ("HCNB_DATA", "PYTHONPATH")}
        environment["XDG_CACHE_HOME"] = str(scratch / "cache")

        def run(command, *arguments, **options):
            words = commands / command, *arguments
            return subprocess.run(
                words, cwd=empty, env=environment, check=True, text=True, **options
            )

        found = run("python", "-c", "import hcnb; print(*hcnb.__path__)", capture_output=True)
        assert Path(found.stdout.strip()).samefile(package), found.stdout
        before = contents(package)
        run("hcnb", "run", "default")

        for generated in ("index.md", "claims.md", "theorems.md"):
            ours, committed = (base / "outputs" / generated for base in (empty, ROOT))
            missing = {*committed.read_text().splitlines()} - {*ours.read_text().splitlines()}
            assert not missing, f"{generated} lacks {missing}"

        run("hcnb", "copy", "mine")
        one_study = "-p", "study", "epochs", "-p", "output_dir", "one", "--no-progress-bar"
        run("python", "-m", "papermill", "mine/notebooks/ablations.ipynb", "out.ipynb", *one_study)
        assert len([*empty.glob("one/figures/ablation-*.png")]) == 14
        run_the_manuals_own_experiment(run, empty)
        assert contents(package) == before, "something was written inside the package"
    print(f"Installed from {kind}, hcnb brings back every figure in an empty folder.")


if __name__ == "__main__":
    if sys.argv[1:] not in (["wheel"], ["git"]):
        sys.exit(__doc__)
    main(sys.argv[1])
