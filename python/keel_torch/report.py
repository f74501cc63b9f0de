"""What a step saw and did."""

from dataclasses import dataclass, field
from typing import Any, Literal

# The native module's sentences, where they name things that Python calls otherwise.
_PYTHON_WORDS = {
    "keel::HeadroomScale": 'loss_scale="headroom"',
    "keel::Rollback": "rollback=True",
    "keel::ClipNorm": "max_grad_norm",
    "Give step the loss": "Call the optimizer's backward(loss)",
    "Probes name the first, and their audit lists what to hold in fp32.": (
        "watch names the first, audit_fp16 lists them, and keep_in_fp32 mends them."
    ),
    "Look at the code that makes that tensor. If it may hold infinities, as masked scores do, do "
    "not probe it.": (
        "No loss scale can mend that. If that module outgrows fp16, use audit_fp16 and "
        "keep_in_fp32. If it may give infinities, have watch ignore it."
    ),
}


@dataclass(frozen=True)
class Report:
    """One step's verdict. `str` gives it in one line, and `explanation` in full."""

    applied: bool
    """Whether the weights were updated."""
    cause: str | None
    """What was wrong, such as "non_finite_loss". "divergence" and "underflow" skip nothing."""
    tensor: str | None
    """The parameter at fault, if the cause has one."""
    index: int | None
    """Its first element at fault, in the order of its memory."""
    probe: str | None
    """With `watch`, the first module whose output, or the gradient of that, was not finite."""
    probe_pass: Literal["forward", "backward"] | None
    """Which of the two it was."""
    rank: int | None
    """The rank at fault, if there are several and one stands out."""
    loss: float | None
    """The sum of the step's losses, unscaled, as a mean over the ranks."""
    grad_norm: float
    """Unscaled, before clipping."""
    max_grad: float
    """The largest finite magnitude, unscaled, before clipping."""
    clip_factor: float
    lr: float
    """The first group's, times what rollbacks have cut it by."""
    loss_scale: float
    """The one that this step's gradients carried."""
    next_loss_scale: float
    attempts: int
    """Steps so far, applied or not."""
    updates: int
    skips: int
    skips_in_a_row: int
    non_finite: int
    """How many gradient elements, weights or results were not finite."""
    rolled_back: bool
    rollbacks: int
    fatal: bool
    """Whether the run cannot go on."""
    remedy: str = field(repr=False)
    explanation: str = field(repr=False)
    """The line, the remedy and a table of the recent steps."""
    line: str = field(repr=False)

    def __str__(self) -> str:
        return self.line


def make_report(fields: dict[str, Any], backward: bool) -> Report:
    probe = "first bad gradient at the output of" if backward else "first bad output from"
    for key in ("line", "remedy", "explanation"):
        for native, ours in (*_PYTHON_WORDS.items(), ("first bad probe", probe)):
            fields[key] = fields[key].replace(native, ours)
    if backward and fields["probe"] is not None and fields["cause"] == "non_finite_gradient":
        hint = " If the code that uses that output outgrows fp16, give its module to keep_in_fp32."
        fields["explanation"] = fields["explanation"].replace(
            fields["remedy"], fields["remedy"] + hint
        )
        fields["remedy"] += hint
    if fields["probe"] is None:
        return Report(probe_pass=None, **fields)
    return Report(probe_pass="backward" if backward else "forward", **fields)


class TrainingError(RuntimeError):
    """Ends a run that cannot go on. The state is whole, and can still be saved."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"keel: training cannot go on: {self.report.explanation}"
