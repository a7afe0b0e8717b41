"""No answer is lost, whoever writes the file and whenever they stop."""

import copy
import hashlib
import json
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import hcnb
from hcnb.labels import items
from hcnb.labels.items import Items
from hcnb.plumbing import files

pytestmark = pytest.mark.filterwarnings("ignore:.*began with another fit")
SIZE = 24
CLASSES = ["cat", "dog"]
PREDICTIONS = CLASSES * (SIZE // 2)


def opened_audit(path):
    return hcnb.ClassifierAudit(PREDICTIONS, range(SIZE), seed=0, path=path)


def opened_pool(path):
    def fit(indices, labels):
        return np.eye(2)[np.arange(SIZE) % 2]

    return hcnb.Pool(
        fit,
        SIZE,
        SIZE,
        seed=0,
        batch=4,
        path=path,
        classes=CLASSES,
        ids=[f"item {n}" for n in range(SIZE)],
    )


class Labelling(RuleBasedStateMachine):
    """Two people share a file. A plain dictionary says what it must hold."""

    PERSON = st.integers(0, 1)
    LABEL = st.sampled_from([*CLASSES, None])  # None stands for a skip

    @initialize(opened=st.sampled_from([opened_audit, opened_pool]))
    def begin(self, opened):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "state.json")
        self.opened = opened
        self.people = [opened(self.path), opened(self.path)]
        self.expected = {}
        self.corrected = []
        self.handed_out = set()
        self.ask(0, 3)
        self.answer_with(self.people[0], min(self.handed_out), "cat")  # a pool needs one to train
        self.expected[min(self.handed_out)] = "cat"
        self.handed_out.remove(min(self.handed_out))

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def answer_with(self, person, item, label, correct=False):
        if label is None:
            person.skip([item], correct=correct)
        else:
            person.add({item: label}, correct=correct)

    @rule(who=PERSON, count=st.integers(1, 6))
    def ask(self, who, count):
        person = self.people[who]
        if self.opened is opened_audit:
            batch = person.next(count)
            assert len(batch) == min(count, SIZE - len(self.expected))
        else:
            batch = person.next()
            assert set(batch) >= self.handed_out - self.expected.keys()
        assert not self.expected.keys() & batch and len(set(batch)) == len(batch)
        self.handed_out.update(batch)

    @rule(who=PERSON, data=st.data(), label=LABEL, correct=st.booleans())
    def answer(self, who, data, label, correct):
        item = data.draw(st.sampled_from(sorted(self.handed_out)))
        earlier = self.expected.get(item, label)
        is_change = earlier != label and (earlier is not None or item in self.corrected)
        if is_change and not correct:
            with pytest.raises(ValueError, match="correct=True"):
                self.answer_with(self.people[who], item, label)
            return
        self.answer_with(self.people[who], item, label, correct)
        self.expected[item] = label
        if is_change:
            self.corrected.append(item)

    @rule(who=PERSON, label=st.sampled_from(CLASSES))
    def answer_all_that_wait(self, who, label):
        batch = dict.fromkeys(self.handed_out - self.expected.keys(), label)
        self.people[who].add(batch)
        self.expected |= batch

    @rule(who=PERSON)
    def stop_and_open_again(self, who):
        self.people[who] = self.opened(self.path)

    @precondition(lambda self: self.opened is opened_audit)
    @rule()
    def load_and_save_a_copy(self):
        hcnb.load(self.path).to_json(self.path)

    @precondition(lambda self: self.handed_out - self.expected.keys())
    @rule(who=PERSON, step=st.sampled_from(["os.fsync", "pathlib.Path.replace"]))
    def crash_while_saving(self, who, step):
        item = min(self.handed_out - self.expected.keys())
        with mock.patch(step, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            self.people[who].add({item: "dog"})
        self.people[who] = self.opened(self.path)

    @invariant()
    def everyone_sees_every_answer(self):
        assert [person.answers for person in self.people] == [self.expected] * 2
        saved = json.loads(self.path.read_text())
        assert dict(saved["answers"]) == self.expected
        assert [change["position"] for change in saved["corrections"]] == self.corrected
        assert dict(saved["asked"]).keys() >= self.handed_out


@pytest.mark.parametrize("examples", [8, pytest.param(30, marks=pytest.mark.slow)])
def test_two_people_who_share_a_file_lose_no_answer(examples):
    limits = settings(max_examples=examples, stateful_step_count=30)
    run_state_machine_as_test(Labelling, settings=limits)


@pytest.mark.slow
def test_processes_that_add_at_once_keep_every_label(tmp_path):
    audit = opened_audit(tmp_path / "state")
    program = """
import sys, hcnb
audit = hcnb.ClassifierAudit.open(sys.argv[1])
print(flush=True)
sys.stdin.read()
for item in range(int(sys.argv[2]), 24, 2):
    audit.add({item: "cat"})
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    people = [
        subprocess.Popen([sys.executable, "-c", program, tmp_path / "state", first], **pipes)
        for first in "01"
    ]
    for person in people:
        person.stdout.readline()
    for person in people:
        person.stdin.close()
    assert [person.wait() for person in people] == [0, 0] and audit.labels == SIZE


def test_a_batch_that_cannot_be_saved_is_not_handed_out_and_labels_wait_in_memory(tmp_path):
    ours, theirs = opened_audit(tmp_path / "state"), opened_audit(tmp_path / "state")
    first, second = ours.next(2)
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")):
        with pytest.raises(OSError, match="No space"):
            ours.next(3)
        with pytest.raises(OSError, match="No space"):
            ours.add({first: "cat"})
    theirs.add({second: "dog"})
    ours.next(1)
    assert hcnb.load(tmp_path / "state").answers == {first: "cat", second: "dog"}


def test_a_file_that_became_something_else_is_left_alone(tmp_path):
    audit = opened_audit(tmp_path / "state")
    other = hcnb.ClassifierAudit(PREDICTIONS, range(SIZE), seed=1).to_json()
    (tmp_path / "state").write_text(other)
    with pytest.raises(ValueError, match="now holds something else"):
        audit.add({0: "cat"})
    assert (tmp_path / "state").read_text() == other


@pytest.mark.parametrize("opened", [opened_audit, opened_pool])
def test_a_file_is_written_through_its_link_and_keeps_its_mode(opened, tmp_path):
    real = tmp_path / "shared" / "state.json"
    opened(real)
    real.chmod(0o600)
    link = tmp_path / "link.json"
    link.symlink_to(real)
    opened(link).add({0: "cat"})
    assert link.is_symlink() and opened(real).answers == {0: "cat"}
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
    assert not list(tmp_path.glob(".*lock"))  # the lock is beside the real file


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_a_second_user_of_the_group_may_add_and_a_reader_may_not():
    def add_as(user, groups, item):
        child = os.fork()
        if child == 0:
            os.setgroups(groups)
            os.setgid(user)
            os.setuid(user)
            os.umask(0o077)
            try:
                hcnb.ClassifierAudit.open(path).add({item: "cat"})
            except BaseException as error:
                os._exit(2 if "read-only for you" in str(error) else 1)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    team = 60_000
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        path = Path(folder, "state.json")
        opened_audit(path).add({0: "cat"})
        os.chown(path, 0, team)
        path.chmod(0o664)
        assert [add_as(60_001, [team], 1), add_as(60_002, [team], 2)] == [0, 0]
        assert add_as(60_003, [], 3) == 2
        assert sorted(hcnb.load(path).answers) == [0, 1, 2] and path.stat().st_gid == team


@given(st.lists(st.text(max_size=3), min_size=1, max_size=12, unique=True), st.randoms())
def test_ids_in_blocks_are_found_as_in_a_list(ids, random):
    with mock.patch.object(items, "_BLOCK", 4):
        fresh = Items.checked(ids, len(ids))
        stored = Items.from_blocks(len(ids), fresh.blocks)
        positions = random.choices(range(len(ids)), k=5)
        assert stored.ids_at(positions) == [ids[at] for at in positions]
        assert stored.find([*stored.ids_at(positions), "unknown", 7]) == [*positions, -1, -1]
        assert stored.digest == fresh.digest


JSON = st.recursive(
    st.none() | st.integers(-9, 9) | st.floats(-9, 9) | st.text(max_size=3),
    lambda part: (
        st.lists(part, max_size=3) | st.dictionaries(st.text(max_size=2), part, max_size=3)
    ),
)


@given(JSON)
def test_a_document_written_in_pieces_has_the_plain_text_and_checksum(value):
    text = files.dump_document("kind", 1, {"value": value}, None)
    plain = json.loads(
        json.dumps({"format": "kind", "version": 1, "value": value}), parse_int=float
    )
    checksum = hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
    assert f'  "value": {json.dumps(value)},\n  "checksum": "{checksum}"' in text


def test_labels_tried_on_a_deep_copy_never_reach_the_file(tmp_path):
    audit = opened_audit(tmp_path / "state")
    trial = copy.deepcopy(audit)
    trial.add(dict.fromkeys(trial.next(3), "cat"))
    assert (trial.labels, audit.labels) == (3, 0)
