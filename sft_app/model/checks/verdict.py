"""What a comparison of packed with unpacked finds."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    finding: str
    cause: str = ""  # the likely one, should the check have failed
    sample: str | None = None  # where it first fails
    token: int | None = None
    value: float | None = None
    tolerance: float | None = None

    @property
    def complaint(self) -> str:
        where = "" if self.sample is None else f" First at sample {self.sample}, token {self.token}."
        return f"{self.name}: {self.finding}.{where} Likely cause: {self.cause}."


@dataclass(frozen=True)
class Verdict:
    """The checks are in the order of their power to explain: the first that fails is the one to read."""

    title: str
    checks: list[Check]
    samples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def failure(self) -> Check | None:
        return next((check for check in self.checks if not check.passed), None)

    def as_dict(self) -> dict[str, Any]:
        checks = [asdict(check) | {"cause": "" if check.passed else check.cause} for check in self.checks]
        return {"title": self.title, "passed": self.failure is None, "checks": checks, "samples": self.samples}
