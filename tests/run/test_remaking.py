"""`hcnb run paper`, whose progress is its records, and `hcnb compare`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import hcnb
from hcnb import cli, experiments
from hcnb.experiments import datasets, selection
from hcnb.plumbing import files
from hcnb.run import plan
from hcnb.run.parts import make_jobs
from tests.parameters import params_of
from tests.run.harness import write

MNIST = "mnist_112a712f_labels500_epochs120_sigma0.0001_draws7000_seed0.npz"
CIFAR = "cifar100_69c0262a_muscle-fd36a802_labels500_epochs7_sigma0.0001_draws7000_seed0.npz"


@pytest.fixture
def hcnb_command(capsys):
    def run(*words):
        status = cli.main([*map(str, words)])
        return status, "".join(capsys.readouterr())

    return run


def listed(output, status):
    return [line.split()[-1] for line in output.splitlines() if line.lstrip().startswith(status)]


def copy_in(folder, pattern):
    (folder / "records").mkdir(parents=True, exist_ok=True)
    for file in files.RECORDS.glob(pattern):
        shutil.copy(file, folder / "records")


def test_the_parts_make_every_committed_record_exactly_once():
    def records_of(part):
        digest = datasets.official_digest(part.params.dataset)
        studies = selection.of_notebook(part.params)
        return {key.file_name for study in studies for key in study.record_keys(digest)}

    parts = [job for job in make_jobs(plan.read_plan("paper", {})) if not job.whole]
    made = [
        name for each in parts for name in records_of(each).difference(*map(records_of, each.needs))
    ]
    committed = {file.name for file in files.RECORDS.glob("[mc]*")}
    assert len(made) == len(set(made)) and committed == set(made)
    assert {part.params.output_dir for part in parts} == {files.default_output_dir() / "remake"}


def test_only_the_folders_own_records_count_as_done(tmp_path, hcnb_command):
    def recorded():
        return listed(hcnb_command("run", "paper", "--out", tmp_path, "--dry-run")[1], "recorded")

    assert recorded() == [] and [*tmp_path.iterdir()] == []
    copy_in(tmp_path, MNIST)
    copy_in(tmp_path, CIFAR)  # its part also makes a control
    assert recorded() == ["mnist-500-labels-seed0"]
    copy_in(tmp_path, "cifar100_*supervised*labels500_*seed0.npz")
    assert recorded() == ["mnist-500-labels-seed0", "cifar100-500-labels-seed0"]


def test_the_default_run_retrains_no_record(tmp_path, hcnb_command):
    _, output = hcnb_command("run", "default", "--out", tmp_path, "--dry-run")
    assert listed(output, "to run") == ["mnist", "ablations", "cifar100", "theory"]


def test_its_notebooks_read_no_committed_record(tmp_path, monkeypatch):
    """The pretrained ones are the exception, which tests/notebooks/test_pretrained.py checks."""
    monkeypatch.setenv(files.REMAKE, "1")
    params = params_of("paper", "mnist", output_dir=tmp_path)
    with pytest.raises(OSError, match="is missing"):
        experiments.paper_scale("mnist", params)


def test_the_committed_folder_is_refused_by_any_name(tmp_path, hcnb_command):
    (tmp_path / "link").symlink_to(files.RECORDS.parent)
    for command in ("run", "paper", "--dry-run", "--out"), ("compare",):
        status, output = hcnb_command(*command, tmp_path / "link")
        assert status == 1 and "holds the committed records" in output


def test_only_takes_the_matching_parts_and_those_that_they_need(hcnb_command):
    patterns = "--only", "ablations-baselines-500-*", "--only", "cifar100-500-*[12]"
    assert listed(hcnb_command("run", "paper", "--dry-run", *patterns)[1], "to run") == [
        "mnist-500-labels-seed0",
        "cifar100-500-labels-seed1",
        "cifar100-500-labels-seed2",
        "ablations-baselines-500-labels",
    ]
    status, output = hcnb_command("run", "paper", "--only", "minst*")
    assert status == 1 and "no part is named like 'minst*'" in output


@pytest.mark.usefixtures("forked_kernels")
def test_parts_from_two_folders_merge_by_copying_and_draw_nothing(data_dir, tmp_path, hcnb_command):
    file = tmp_path / "small.yaml"
    file.write_text("remake: true\ndataset: mnist\ncheckpoints: [20, 40]\nepochs: 1\ndraws: 1")
    command = "run", file, "--data", data_dir, "--out"
    for labels in "20", "40":
        assert hcnb_command(*command, tmp_path / labels, "--only", f"*-{labels}-*")[0] == 0
        assert not (tmp_path / labels / "figures").exists()
        shutil.copytree(tmp_path / labels / "records", tmp_path / "all/records", dirs_exist_ok=True)
    assert listed(hcnb_command(*command, tmp_path / "all", "--dry-run")[1], "to run") == ["mnist"]


def test_a_failed_download_is_tried_once_before_any_job(tmp_path, monkeypatch, hcnb_command):
    def refuse(_dataset, _folder):
        raise OSError("MNIST could not be downloaded")

    monkeypatch.setattr(datasets, "download", refuse)
    found = hcnb_command("run", "paper", "--out", tmp_path, "--data", tmp_path)
    assert found == (1, "hcnb: MNIST could not be downloaded\n")


def test_compare_fails_with_nothing_to_compare(tmp_path, hcnb_command):
    copy_in(tmp_path, "pretrained*")
    status, output = hcnb_command("compare", tmp_path)
    assert status == 1 and "nothing to compare" in output


@pytest.mark.parametrize(
    "name, share, status",
    [(MNIST, 0, 0), (MNIST, 0.001, 0), (MNIST, 0.004, 1), (CIFAR, 0.004, 0), (CIFAR, 0.011, 1)],
)
def test_compare_holds_each_data_set_to_its_tolerance(name, share, status, tmp_path, hcnb_command):
    record = hcnb.load(files.RECORDS / name)
    wrong = record.matrix._always_wrong.copy()
    wrong[np.flatnonzero(wrong)[: round(share * len(wrong))]] = False
    better = replace(record, matrix=replace(record.matrix, _always_wrong=wrong))
    better.write(tmp_path / "records" / name)
    found, output = hcnb_command("compare", tmp_path)
    assert found == status and ("BEYOND" in output) == bool(status)
    assert f"lacks the other {len([*files.RECORDS.glob('[mc]*')]) - 1}." in output


ROWS = [
    {"rule": "a", "error": 0.25, "strata": [{"size": 1}]},
    {"rule": "b", "error": 0.5, "picked": 3, "strata": [{"size": 2}]},
]


@pytest.mark.parametrize(
    "rows, expected",
    [
        (ROWS, "Its measurements are identical."),
        (ROWS[:1], "Its number of rows is 1, and was 2."),
        (
            [ROWS[0] | {"error": 0.26}, ROWS[1] | {"error": 0.4}],
            "The column error differs in 2 of 2 rows. "
            "Where it differs most, it is 0.4, and was 0.5.",
        ),
        (
            [ROWS[0] | {"picked": 7}, ROWS[1] | {"picked": 4}],
            "The column picked differs in 2 of 2 rows. "
            "Where it differs most, it is 7, and was missing.",
        ),
        (
            [ROWS[0], {name: value for name, value in ROWS[1].items() if name != "picked"}],
            "The column picked differs in 1 of 2 rows. "
            "Where it differs most, it is missing, and was 3.",
        ),
        ([ROWS[0] | {"rule": "c"}, ROWS[1]], "The column rule differs in 1 of 2 rows."),
        ([ROWS[0], ROWS[1] | {"strata": []}], "The column strata differs in 1 of 2 rows."),
    ],
)
def test_compare_says_how_far_a_study_differs(rows, expected, tmp_path, monkeypatch, hcnb_command):
    (file,) = files.RECORDS.glob("*labels30000*_norms.json")
    for folder, its_rows in ("old", ROWS), ("new", rows):
        study = replace(hcnb.load(file), values={"rows": its_rows})
        study.write(tmp_path / folder / "records" / file.name)
    monkeypatch.setattr(files, "RECORDS", tmp_path / "old" / "records")
    monkeypatch.setattr("hcnb.run.compare._changed_verdicts", lambda _: 0)
    _, output = hcnb_command("compare", tmp_path / "new")
    assert output.splitlines()[3:-2] == [f"  {expected}"]


TWO_CLAIMS = """
import pathlib

folder = pathlib.Path(output_dir)
verdict = "does not" if any(folder.glob("records/*")) else "reproduces"
rows = ["Claim | Verdict", "--- | ---", "It stays | proved", f"It moves | {verdict}"]
(folder / "claims.md").write_text("".join(f"| {row} |\\n" for row in rows))
"""


def test_compare_judges_the_claims_with_each_set_of_records(tmp_path, monkeypatch, hcnb_command):
    write(tmp_path / "ablations.ipynb", "study = ''\noutput_dir = ''", TWO_CLAIMS)
    monkeypatch.setattr(files, "NOTEBOOKS", tmp_path)
    copy_in(tmp_path, "*labels30000*_norms.json")
    status, output = hcnb_command("compare", tmp_path)
    assert status == 1 and "CHANGED: It moves: 'does not', which was 'reproduces'" in output
    assert "1 of 2 claims have the same verdict" in output


@pytest.mark.slow  # it runs the whole ablations notebook twice
def test_compare_fails_when_a_study_changes_a_verdict(tmp_path, hcnb_command):
    (file,) = files.RECORDS.glob("*labels30000*_norms.json")
    study = hcnb.load(file)
    study.values["rows"][0]["complexity"] *= 100  # the bound then ends higher than it began
    study.write(tmp_path / "records" / file.name)
    status, output = hcnb_command("compare", tmp_path)
    (changed,) = (line for line in output.splitlines() if "CHANGED" in line)
    assert status == 1 and "Norm-based bounds may grow" in changed
