"""The results of comparing a forward path with the reference model."""

from dataclasses import asdict, dataclass, field
from typing import Any

WITH_IMAGES = " with images"  # ends the name of a check that ran on the user's images


@dataclass(frozen=True)
class Check:
    """One test of a forward path, such as "isolation" or "gradient": a row of the table that `verify` prints."""

    name: str
    passed: bool
    finding: str
    cause: str = ""  # the likely cause, if the check failed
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
    """A list of checks, ordered so that the first one that fails best explains the failure."""

    title: str
    checks: list[Check]
    samples: list[dict[str, Any]] = field(default_factory=list)
    unsupported: str | None = None  # what the model does that the path does not reproduce, if that is why it failed
    in_kernel: bool = False  # only the attention kernel ran

    @property
    def with_images(self) -> bool:
        """Whether it failed on images, and so passed on text."""
        return self.failure is not None and self.failure.name.endswith(WITH_IMAGES)

    @property
    def failure(self) -> Check | None:
        return next((check for check in self.checks if not check.passed), None)

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def reason(self) -> str:
        """Why it failed."""
        assert self.failure is not None
        return self.unsupported or self.failure.complaint.removesuffix(".")

    def as_dict(self) -> dict[str, Any]:
        checks = [asdict(check) | {"cause": "" if check.passed else check.cause} for check in self.checks]
        return {"title": self.title, "passed": self.passed, "checks": checks, "samples": self.samples}
