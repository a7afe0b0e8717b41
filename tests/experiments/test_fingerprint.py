"""Which changes give a user's experiment another digest, and which keep its stored records."""

import pickle
import sys
import warnings
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import hcnb
from hcnb import experiments
from hcnb.experiments import _fingerprint, _own
from hcnb.experiments._fingerprint import fingerprint, libraries
from hcnb.experiments._studies import notebook

X = np.random.default_rng(0).normal(size=(60, 3))
Y = (X[:, 0] > 0) * 1
DATA = (X[:40], Y[:40]), (X[40:], Y[40:])
START = """
import copy, functools, pickle, re, sys, threading, torch
from torch import nn

def around(layer):
    return nn.Sequential(nn.Linear(3, 4), layer, nn.Linear(4, 2))

def model():
    return around(nn.ReLU())

def train(network, inputs, labels):
    pass
"""
FROM_A_FILE = """
def model():
    with open(FILE) as file:
        return around(eval(file.read()))
"""


@pytest.fixture
def params(tmp_path):
    return experiments.parameters("mine", {"checkpoints": 20, "draws": 2, "output_dir": tmp_path})


def define(code, **given):
    names = {"__name__": "__main__", **given}
    exec(code, names)
    return names


def sweep(params, code="", **given):
    names = define(START + code, **given)
    table = experiments.sweep(params, data=DATA, model=names["model"], train=names["train"])
    return table.source[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit", "error:a change to")
@pytest.mark.parametrize(
    "before, after",
    [
        ("nn.Identity()", "nn.ReLU()"),
        ("nn.LeakyReLU(0.1)", "nn.LeakyReLU(0.2)"),
        ("nn.Linear(4, 4)", "nn.Linear(4, 4).requires_grad_(False)"),
        ("nn.RNN(4, 4)", "nn.RNN(4, 4, nonlinearity='relu')"),
        ("hooked(lambda _, x, y: y)", "hooked(lambda _, x, y: -y)"),
        ("traced(nn.Tanh())", "traced(nn.ReLU())"),
    ],
)
def test_a_layer_that_a_file_chooses_is_noticed(before, after, params, tmp_path):
    helpers = """
def hooked(hook):
    layer = nn.ReLU()
    layer.handle = layer.register_forward_hook(hook)
    return layer

def traced(layer):
    return torch.jit.trace(layer, torch.ones(1, 4))
"""
    file = tmp_path / "layer.txt"
    names = define(START + FROM_A_FILE + helpers, FILE=str(file))
    digests = []
    for layer in before, before, after:
        file.write_text(layer)
        digests.append(_own.OwnExperiment.checked(DATA, names["model"], len, params).digest)
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("found", ["getattr(sys.modules['layers'], 'Scale')()", "pickle.loads(P)"])
def test_a_class_that_the_builder_does_not_name_is_noticed(found, params, monkeypatch):
    sources = []
    for factor in 1, 1, -1:
        module = ModuleType("layers")
        module.__file__ = "/project/layers.py"
        monkeypatch.setitem(sys.modules, "layers", module)
        layer = f"class Scale(nn.Module):\n def forward(self, x): return {factor} * x"
        exec(f"from torch import nn\n{layer}", vars(module))
        code = f"def model(): return around({found})"
        sources.append(sweep(params, code, P=pickle.dumps(module.Scale())))
    assert sources == ["computed", "recorded", "computed"]


PATCHES = [
    (nn.ReLU, "forward", lambda self, x: -x),
    (nn.ReLU, "forward", nn.Tanh.forward),
    (nn.functional, "relu", lambda x, inplace: -x),
    (nn.functional, "relu", nn.functional.silu),
    (nn, "ReLU", nn.Tanh),
    (torch.optim.SGD, "step", lambda self: None),
]


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("patch", PATCHES)
def test_a_patched_library_is_noticed(patch, is_first, params, monkeypatch):
    code = "def train(network, *_): torch.optim.SGD"
    if is_first:
        record_by_the_first_rules(params, code)
    else:
        sweep(params, code)
    monkeypatch.setattr(*patch)
    assert [sweep(params, code), sweep(params, code)] == ["computed", "recorded"]


def test_an_attribute_that_is_random_despite_the_seeds_is_named(params):
    code = """
def model():
    network = around(nn.ReLU())
    network.tag = __import__("uuid").uuid4().hex
    return network
"""
    with pytest.warns(UserWarning, match=r"`model\(\)\.tag` would not be noticed"):
        assert [sweep(params, code), sweep(params, code)] == ["computed", "recorded"]


@pytest.mark.parametrize(
    "value",
    [
        "re.compile('{}')",
        "dict(a={}).items()",
        "dict(a={}).values()",
        "memoryview(b'{}')",
        "[None, np.tanh, np.sin][{}]",
    ],
)
def test_a_global_that_cannot_be_copied_is_noticed(value, params):
    code = f"SETTING = {value}\ndef train(*_): SETTING"
    sources = [sweep(params, code.format(number), np=np) for number in (1, 1, 2)]
    assert sources == ["computed", "recorded", "computed"]


@pytest.mark.parametrize("value", ["(x for x in [1])", "{'a': [re.match('a', 'a')]}"])
def test_a_global_with_no_digest_is_named(value, params):
    code = f"RATES = {value}\ndef train(*_): return [dict(a=RATES and 1)]"
    with pytest.warns(UserWarning, match="`RATES` would not be noticed"):
        sweep(params, code)
    with pytest.warns(UserWarning, match="`RATES` would not be noticed"):
        experiments.study("mine", params, measure=define(START + code)["train"])


def test_a_lock_or_a_log_brings_no_warning(params, tmp_path):
    code = "LOCK = threading.Lock()\ndef train(*_): LOCK, LOG"
    with (tmp_path / "log").open("w") as log, warnings.catch_warnings():
        warnings.filterwarnings("error", "a change to")
        assert sweep(params, code, LOG=log) == "computed"


DOCUMENTED = """
import functools

class Outer:
    {0}
    width: int = 3

    @functools.cached_property
    def size(self):
        {0}
        return 2

def function():
    {0}
    class Inner:
        "Always{1}."
    return Outer, Inner, "text"
"""


def test_a_docstring_counts_only_if_the_code_reads_one():
    versions = [define(DOCUMENTED.format(repr(text), text)) for text in ("One.", "Two.")]
    versions.append(define(DOCUMENTED.format("", "")))
    assert len({fingerprint(names["function"]) for names in versions}) == 1
    readers = [eval("lambda: function.__doc__", names) for names in versions]
    assert len(set(map(fingerprint, readers))) == 3


def test_a_docstring_that_is_also_a_value_counts():
    code = "def function():\n '{0}'\n return '{0}'"
    assert len({fingerprint(define(code.format(text))["function"]) for text in "ab"}) == 2


def test_reading_annotations_changes_nothing():
    kind = define(DOCUMENTED.format("", ""))["Outer"]
    before = fingerprint(kind)
    assert kind.__annotations__ == {"width": int}
    if sys.version_info < (3, 14):
        kind.__annotations_cache__ = {"width": int}  # as reading them does from 3.14 on
    assert fingerprint(kind) == before


@pytest.mark.parametrize(
    "use, body, is_noticed",
    [
        ("helpers.used()", "1", False),
        ("helpers.used()", "other()", True),
        ("helpers.used()", "globals()['RATE']", True),
        ("helpers.used()", "sys.modules[__name__].other()", True),
        ("getattr(helpers, 'other')()", "1", True),
    ],
)
def test_a_helper_counts_only_if_the_code_may_reach_it(use, body, is_noticed):
    digests = set()
    for rate in 1, 2:
        helpers = ModuleType("helpers")
        source = f"import sys\nRATE = {rate}\ndef other(): return {rate}\ndef used(): return {body}"
        exec(source, vars(helpers))
        digests.add(fingerprint(eval(f"lambda: {use}", define("", helpers=helpers))))
    assert (len(digests) == 2) == is_noticed


def test_moving_our_code_changes_no_digest(monkeypatch):
    ours = hcnb.label_pool, hcnb.Audit, hcnb.holdout_bound
    before = fingerprint(ours), _fingerprint.first_fingerprint(ours)
    monkeypatch.setattr(hcnb.Audit, "__module__", "hcnb._elsewhere")
    monkeypatch.setitem(hcnb.label_pool.__globals__, "__name__", "hcnb._elsewhere")
    assert (fingerprint(ours), _fingerprint.first_fingerprint(ours)) == before


def test_a_new_release_changes_no_digest(monkeypatch):
    digests = []
    for version in "0.1.0", "9.9.9":
        monkeypatch.setattr(hcnb, "__version__", version)
        libraries.library_of.cache_clear()
        digests.append((fingerprint(hcnb.Audit), _fingerprint.first_fingerprint(hcnb.Audit)))
    libraries.library_of.cache_clear()
    assert digests[0] == digests[1]


STUDY = '''
import hcnb
from hcnb import Audit, holdout_bound, label_pool

def measure(run):
    """A docstring."""
    return [{"x": len([hcnb.label_pool, Audit, holdout_bound, label_pool]) * params.draws}]
'''


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the digests are of 3.11's bytecode")
def test_the_first_rules_give_the_digests_that_were_stored(params, monkeypatch):
    """The expected values come from hcnb at commit 51bfc5e."""
    monkeypatch.setattr(torch, "__version__", "2")
    libraries.library_of.cache_clear()
    study = _fingerprint.first_fingerprint(define(STUDY, params=params)["measure"])
    names = define(START.replace("around(nn.ReLU())", "nn.Linear(3, 2).apply(clear)") + CLEAR)
    monkeypatch.setattr(_own, "has_records", lambda *_: True)
    experiment = _own.OwnExperiment.checked(DATA, names["model"], names["train"], params)
    libraries.library_of.cache_clear()
    assert (study[:16], experiment.code_digest[:16]) == ("556a4c0df9670c42", "8e19e4a3330c4e9f")


CLEAR = "def clear(layer): [nn.init.zeros_(weight) for weight in layer.parameters()]"


def record_by_the_first_rules(params, code, **given):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_own, "has_records", lambda *_: True)
        patch.setattr(_own, "fingerprint", lambda *_, **__: "")  # so it finds nothing unsafe
        assert sweep(params, code, **given) == "computed"


def test_an_experiment_keeps_its_first_records_and_its_cache(params, tmp_path):
    record_by_the_first_rules(params, "")
    assert sweep(params) == "recorded"
    assert sweep(replace(params, sigma=0.5)) == "computed"
    assert len([*tmp_path.glob("cache/network-*")]) == 1


def test_first_records_are_not_trusted_if_the_builder_reads_a_file(params, tmp_path):
    file = tmp_path / "layer.txt"
    file.write_text("Identity")
    code = "def model():\n with open(FILE) as f: return around(getattr(nn, [*f][0])())"
    record_by_the_first_rules(params, code, FILE=str(file))
    file.write_text("ReLU")
    assert sweep(params, code, FILE=str(file)) == "computed"


@pytest.mark.parametrize(
    "value, source",
    [
        ("'a'", "recorded"),
        ("re.compile('a')", "computed"),
        ("np.tanh", "recorded" if getattr(np.tanh, "__dict__", None) else "computed"),
    ],
)
def test_a_study_keeps_its_first_records_where_they_are_safe(value, source, params, monkeypatch):
    measure = define(f"import re, numpy as np\nA = {value}\ndef f(run): return [dict(x=str(A))]")[
        "f"
    ]
    with monkeypatch.context() as patch:
        patch.setattr(notebook, "fingerprint", lambda named, **_: first(named.value))
        first = _fingerprint.first_fingerprint
        experiments.study("mine", params, measure=measure)
    assert experiments.study("mine", params, measure=measure).source[0] == source
