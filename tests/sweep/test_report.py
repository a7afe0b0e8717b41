from hcnb._suite.sweep import report


def test_bars_become_a_status_and_warnings_are_passed_on(capsys, monkeypatch):
    monkeypatch.setattr(report, "_LOG_SECONDS", -1)
    listener = report.Report(expected=1)
    nested = "\n\rTraining:  5%|#  | 1/20\x1b[A\n\rTraining: 10%|## | 2/20\x1b[A\r    \x1b[A"
    for text in "started", "\rUserWarning: damaged\n", nested:
        listener.heard((0.0, ("job", text)))
    listener.tick()
    printed = capsys.readouterr()
    assert printed.out.split("\n") == ["      job: started", "      job: Training: 10%", ""]
    assert printed.err == "job: UserWarning: damaged\n"
