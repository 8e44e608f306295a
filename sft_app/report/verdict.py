"""The verdict of `verify`, in the terminal."""

from sft_app.console import say, show, show_table
from sft_app.evaluation.verify import Verification


def show_verification(verification: Verification) -> None:
    say(", ".join(f"{name}: {value}" for name, value in verification.settings.items()))
    for notice in verification.notices:
        show(notice)
    for verdict in verification.verdicts:
        rows = []
        for check in verdict.checks:
            tolerance = f"{check.tolerance:.1e}" if check.tolerance else ""
            rows.append((check.name, "pass" if check.passed else "FAIL", check.finding, tolerance))
        show_table(verdict.title, ("check", "verdict", "finding", "tolerance"), rows)
