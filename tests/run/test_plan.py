import json
import os
import pickle
import re
import subprocess
import sys
from dataclasses import fields, replace

import pytest

from hcnb import cli, experiments
from hcnb.experiments.readers import SHIPPED
from hcnb.experiments.settings import PROFILES
from hcnb.plumbing import files
from hcnb.run import plan
from hcnb.run.notebooks import Notebook
from hcnb.run.parts import make_jobs

CLEAN = "sigma: 0.0001\ndraws: 7000\ncheckpoints: [500, 3000]\nrecompute: false\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **overrides):
        file = tmp_path / "params.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return {job.notebook.name: job.params for job in plan.read_plan(str(file), overrides)}

    return read


@pytest.mark.parametrize(
    "content",
    [
        'sigma: 1e-4\ndraws: 7e3\ncheckpoints: "500,3000"\nrecompute: "False"',
        "sigma: '1E-4'\ndraws: 7_000\ncheckpoints: 3000, 500\nrecompute: no",
        "draws: 7000.0\ncheckpoints:\n  - 5e2\n  - '3000'\ndata_dir:",
        "checkpoints: 5\nnotebooks:\n  mnist:\n    checkpoints: 500 3000",
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        f"# it\u2019s caf\xe9\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n"),
        "notebooks:\n\tmnist:\n\t\tcheckpoints: '[500, 3000]'",
        "notebooks: [mnist]\nseed: [0]\n" + CLEAN,
        '{\n\t"checkpoints": [500, 3000],\n\t"sigma": 1e-4,\n\t"recompute": false\n}',
        CLEAN.replace(": ", ":\xa0").replace("draws:", "draws\xa0:"),
        CLEAN + "output_dir: None\ndata_dir: null",
        CLEAN + "seed:\ndelta: None\nepochs: ~",
        CLEAN + "dataset: MNIST-5k\ndevice: Auto\nnotebooks: MNIST",
        "draws: 5\nnotebooks:\n  mnist:\n    draws: None\n    checkpoints: [500, 3000]",
        "base: &b {draws: 5, checkpoints: [500, 3000]}\nnotebooks: {mnist: {<<: *b, draws: 7000}}",
        "checkpoints: &both [500, # 1,500\n 3000]\nnotebooks:\n  mnist:\n    checkpoints: *both",
        "---\n# a comment\n\n" + CLEAN.replace("\n", "  # another\n"),
    ],
)
def test_ordinary_spellings_give_the_same_run(content, read):
    assert read(content) == read(CLEAN)


def test_scalars_are_read_as_typed(read, tmp_path):
    found = read("checkpoints: 0500\nseed: 12345678901234567891\ndata_dir: no")["mnist"]
    assert (found.checkpoints, found.seed) == ((500,), (12345678901234567891,))
    assert found.data_dir.name == "no"


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "is empty"),
        ("# only a comment\n", "is empty"),
        ("sigma: 0.1\nseed: 1\nsigma: 0.2", "line 3: the key 'sigma' is repeated"),
        ("sigma=0.1", "must hold `name: value` lines"),
        ("sigma: [1\n", "line 2"),
        (b"# \x81\x8d\nseed: 1", "not text in UTF-8"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
        ("sigam: 0.1", "unknown parameter 'sigam': did you mean 'sigma'"),
        ("notebooks:\n  mnist:\n    Draws: 5", "did you mean 'draws'"),
        ("notebooks:\n  minst:", "unknown notebook 'minst': did you mean 'mnist'"),
        ("notebooks: {}", "`notebooks` is empty"),
        ("sigma: -1", "sigma=-1 .* at least 0"),
        ("sigma: nan", "sigma=nan"),
        ("sigma: 0,001", "sigma='0,001' .* decimal comma write 0.001"),
        ("sigma: [0,001]", r"write 0.001, and for two numbers \[0, 001\]"),
        ("sigma: [0,001,0,01]", "decimal comma"),
        ("base: &b {draws: 5}", "unknown parameter 'base'"),
        ("output_dir: [a, b]", "a path"),
        ("remake: maybe", "true or false"),
        ("delta: 1", "delta=1 .* between 0 and 1"),
        ("draws: 0", "draws=0 .* at least 1"),
        ("draws: 10.5", "draws=10.5 .* whole"),
        ("checkpoints: 4001", "checkpoints=4001 .* at most 4000"),
        ("dataset: mnist\ncheckpoints: [5, 60001]", "checkpoints=60001 .* at most 60000"),
        ("checkpoints: 1,500", r"write 1500 or \[1, 500\]"),
        ("checkpoints: 2 500", r"write 2500 or \[2, 500\]"),
        ("checkpoints: [1,500, 2,500]", "write 1500 or"),
        ("checkpoints: 500, 3\u202f000", "write 3000 or"),
        ("checkpoints: [500, 3.000]", "separates thousands, write 3000"),
        ("draws: 7.000", "separates thousands, write 7000"),
        ("draws: 7,000", "separates thousands, write 7000"),
        ("output_dir: /a/$NO_SUCH_NAME/b", r"\$NO_SUCH_NAME is not"),
        ("seed: 1\n---\nseed: 2", "line 2: a second YAML document"),
        ("seed: 0 1\nnotebooks: [mnist, theory]", "for the theory notebook, seed="),
        ("draws: 1e12", "at most 1,000,000"),
        ("epochs: 1e12", "at most 100,000"),
        ("notebooks: theory\ntrials: 1e12", "at most 100,000"),
        ("seed: &a [*a]", "aliases expand it past the limit"),
        pytest.param("id,label\n" + "1,cat\n" * 9000, "must hold `name: value` lines", id="csv"),
        ("recompute: maybe", "recompute='maybe' .* true or false"),
        ("dataset: cifar", "dataset='cifar' .* 'mnist-5k', 'mnist'"),
        ("dataset: cifar100\ncheckpoints: 50001", "checkpoints=50001 .* at most 50000"),
        ("dataset: cifar100\nprofile: large", "profile='large' .* 'cpu', 'gpu'"),
        ("dataset: cifar100\npseudo_weight: -1", "pseudo_weight=-1 .* at least 0"),
        ("seed: [0, -1]", "seed=-1 .* at least 0"),
        ("seed: []", "one whole number or several"),
        ("study: baselines\nsigma: 0", "sigma=0 .* above 0"),
        ("output_dir: ~no-such-user/x", "output_dir=.* home folder"),
        ("study: sigmas", "study='sigmas' .* 'sigma', 'draws'"),
        ("study: ../../x", "study='../../x'"),
        ("dataset: $\\frac{x}$", "dataset=.* must be one of"),
        ('device: "cpu\\nimport os"', "device=.* must be"),
        ('output_dir: "a\\0b"', "output_dir=.* a path"),
        ("device: gpu", "device='gpu' .* 'cuda'"),
    ],
)
def test_a_bad_file_is_named_in_one_line(content, message, read):
    with pytest.raises(ValueError, match=message) as error:
        read(content)
    assert "params.yaml" in str(error.value) and "\n" not in str(error.value)
    assert len(str(error.value).partition("params.yaml")[2]) < 300


@pytest.mark.parametrize("typed", ["50 100", "[50,100]", "5 100 200", "[20,500,1000]", "[2, 500]"])
def test_a_plain_list_is_not_taken_for_thousands(typed, read):
    expected = tuple(map(int, re.findall(r"\d+", typed)))
    assert read(f"checkpoints: {typed}")["mnist"].checkpoints == expected


def test_a_dry_run_shows_the_values_with_variables_expanded(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PLACE", str(tmp_path))
    (file := tmp_path / "p.yaml").write_text("output_dir: $PLACE/out\ndraws: 7e2")
    assert cli.main(["run", str(file), "--dry-run"]) == 0
    shown = json.loads(capsys.readouterr().out.splitlines()[0].removeprefix("mnist: "))
    assert (shown["output_dir"], shown["draws"]) == (str(tmp_path / "out"), 700)


@pytest.mark.slow
def test_files_past_the_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    aliases = [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(12)]
    thousand = list(range(1, 1001))
    contents = {
        "100,000 bytes": "seed: 1",
        "10 levels": "seed: " + "[" * 2000 + "]" * 2000,
        "aliases expand": "\n".join(["a0: &a0 x", *aliases]),
        "10,000 jobs": f"seed: {thousand}\ncheckpoints: {thousand}",
    }
    paths = [tmp_path / f"{n}.yaml" for n in range(len(contents))]
    for file, content in zip(paths, contents.values(), strict=True):
        file.write_text(content)
    os.truncate(paths[0], 200 * 10**6)
    program = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from hcnb import cli
print([cli.main(["run", file, "--out", "out"]) for file in sys.argv[1:]])
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", program, *paths]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "[1, 1, 1, 1]\n" and not (tmp_path / "out").exists()
    for limit, line in zip(contents, done.stderr.splitlines(), strict=True):
        assert limit in line and "limit" in line


def test_data_comes_from_the_flag_then_the_file_then_the_environment(read, monkeypatch):
    monkeypatch.setenv("HCNB_DATA", "environment")
    assert read("seed: 0")["mnist"].data_dir.name == "environment"
    assert read("data_dir: file")["mnist"].data_dir.name == "file"
    assert read("data_dir: file", data_dir="flag")["mnist"].data_dir.name == "flag"


@pytest.mark.parametrize("name", files.shipped_names())
def test_shipped_files_are_valid(name):
    found = {job.notebook.name: job.params for job in plan.read_plan(name, {})}
    assert len(found["pretrained" if name == "pretrained" else "cifar100"].checkpoints) == 4


def test_a_flat_file_for_cifar_100_fills_in_its_profile(read):
    (found,) = read("dataset: cifar100\nprofile: gpu\npseudo_weight: 5e-1\nepochs:").values()
    assert found.recipe == replace(PROFILES["gpu"], pseudo_weight=0.5)


def test_a_flat_file_with_a_study_runs_the_ablations(read):
    assert read("study: active, m")["ablations"].study == ("m", "active")


@pytest.mark.parametrize("notebook", SHIPPED)
def test_a_notebook_declares_exactly_its_parameters(notebook):
    params = experiments.parameters(notebook, Notebook(notebook).defaults)
    assert list(Notebook(notebook).defaults) == [field.name for field in fields(params)]
    assert pickle.loads(pickle.dumps(params)) == params


def test_sweep_only_is_no_column_of_the_results(tmp_path):
    given = {"checkpoints": 500, "sweep_only": True, "output_dir": tmp_path}
    experiments.sweep(experiments.parameters("cifar100", Notebook("cifar100").defaults | given))
    assert "sweep_only" not in (tmp_path / "results.csv").read_text().splitlines()[0]


def test_a_reader_can_correct_a_typo_and_rerun():
    namespace = Notebook("mnist").defaults | {"In": ["# Parameters\nsigam = 0.1"], "sigam": 0.1}
    with pytest.raises(ValueError, match="did you mean 'sigma'"):
        experiments.parameters("mnist", namespace)
    namespace["In"] += ["# Parameters\nsigma: float = 0.1", "my_own = 1"]
    assert experiments.parameters("mnist", namespace | {"sigma": 0.1}).sigma == 0.1


@pytest.mark.parametrize(
    "text, parts",
    [
        ("notebooks: {theory: , mnist: {checkpoints: [10, 20]}}", 0),
        ("notebooks: {mnist: {checkpoints: [10, 20]}}", 2),
        ("notebooks: {theory: , mnist: {checkpoints: [10, 20], seed: [0, 1, 2]}}", 6),
        ("notebooks: {theory: , mnist: {checkpoints: [10, 20], dataset: mnist}}", 2),
    ],
)
def test_only_a_small_embedded_sweep_beside_other_notebooks_has_no_parts(text, parts, tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(text)
    jobs = make_jobs(plan.read_plan(str(file), {"output_dir": tmp_path}))
    assert sum(not job.whole for job in jobs) == parts
