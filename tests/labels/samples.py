"""The small pool that the tests of `hcnb audit` share."""

import json

POOL = (
    "id,prediction,confidence\n007,cat,0.9\n7,dog,0.55\n1e5,NA,0.7\n=1+1,3,0.8\n-5,cat,0.6\n"
    "é,dog,0.99\n"
)
LABELS = "id,label\n007,cat\n7,cat\n1e5,NA\n'=1+1,3\n-5,cat\né,dog\n"
AWKWARD = ["4006381333941", "000010", "5-3", "=1+1", "1234567890123456789", "é ü", "TRUE", "#N/A"]


def status(audit, state="state"):
    return json.loads(audit(f"status {state} --json"))
