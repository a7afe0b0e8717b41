"""Joining two copies of one audit, which were labelled apart.

Both have the same random order, so their labels together are as valid as either's alone.
"""

from typing import Any

from hcnb.labels.ledger import Answer, Ledger


def join(ours: Ledger, theirs: Ledger, correct: bool) -> None:
    """Take their labels, corrections and batches, or nothing if the copies contradict each other.

    With `correct`, their label wins wherever the copies contradict each other.
    """
    with ours.editing():
        if not ours.is_about_the_same(theirs):
            raise ValueError(
                f"{theirs.file} is not a copy of this audit: its items, model, settings or random "
                "order differ. A copy is made by copying the file, and not by a second start"
            )
        only_theirs = [change for change in theirs.corrections if change not in ours.corrections]
        only_ours = [change for change in ours.corrections if change not in theirs.corrections]
        they_replaced = _replaced(only_theirs)
        we_replaced = _replaced(only_ours)
        withdrawn = theirs.corrected()

        updated: dict[int, Answer] = {}  # answers of ours that they have corrected since the copy
        batch: dict[int, Answer] = {}
        for position, answer in theirs.answers.items():
            if position not in ours.answers:
                batch[position] = answer
                continue
            is_ours_stale = (position, ours.answers[position]) in they_replaced
            is_theirs_stale = (position, answer) in we_replaced
            is_only_skipped = answer is None and position not in withdrawn
            if is_ours_stale and not is_theirs_stale:
                updated[position] = answer
            elif is_ours_stale or not (is_theirs_stale or is_only_skipped):
                batch[position] = answer

        ours.add(batch, correct)  # first, since it may refuse
        ours.answers.update(updated)
        ours.corrections += only_theirs
        ours.asked |= theirs.asked
        ours.classes = list(dict.fromkeys([*ours.classes, *theirs.classes]))
        ours.revision += 1
        ours.is_saved = False


def _replaced(corrections: list[dict[str, Any]]) -> set[tuple[int, Answer]]:
    return {(change["position"], change["before"]) for change in corrections}
