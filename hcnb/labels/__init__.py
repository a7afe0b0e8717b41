"""An add-on that is not in the paper: bounds on a model's error from few true labels.

It needs no torch. It imports only `plumbing/` and the modules at the top of the package.

What users call:
    plan.py          `plan_audit`, the audit with a number of labels that is fixed beforehand
    audit.py         `Audit`, and what every sequential audit offers
    classifier.py    `ClassifierAudit`; predictions.py checks its arguments
    pool.py          `Pool` and `label_pool`; pool_labels.py reads their labels
    cli.py           the arguments of `hcnb audit`; commands.py has its steps

Where the bounds come from (docs/audit-guarantees.md has the proofs):
    strata.py        the fixed audit's exact bound
    sequential.py    the bets, which bound a total loss after every label at once
    order.py         the random order of the items; weights.py says which are drawn sooner
    requirements.py  precision, recall, F1 and the false-positive rate, each as a total loss
    findings.py      from an audit's answers to its bounds and its verdict
    rounds.py        when a pool trains and when it audits; learner.py calls the user's `fit`

Where the labels are kept:
    ledger.py        every answer and correction, and their file; migrations.py reads version 1
    copies.py        joining two copies of one audit
    items.py         the ids of the items
    classes.py       which class a label means

What people read and write:
    sheets.py        a table (table.py) from csv_files.py or workbooks.py
    model_rows.py    what the rows of a model's file mean; label_rows.py does so for labels
    sentences.py     the findings in words
    status.py        the findings as JSON
    report.py        the findings as the page of report.html; plots.py draws its plots
"""
