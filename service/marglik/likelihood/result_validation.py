"""Decides whether an evaluation may be reported, and which findings accompany it."""

import numpy as np

from marglik.errors import Finding, MarglikError
from marglik.likelihood.options import EvaluationOptions
from marglik.likelihood.protocol import Evaluation, Likelihood


def format_subjects(labels: np.ndarray, max_count: int = 10) -> str:
    rest = f" and {len(labels) - max_count} more" if len(labels) > max_count else ""
    return f"subject{'s' * (len(labels) > 1)} {', '.join(labels[:max_count])}{rest}"


def require_valid_result(
    likelihood: Likelihood, internal: np.ndarray, options: EvaluationOptions, evaluation: Evaluation
) -> None:
    """Raise unless every subject's log-likelihood is finite and has converged."""
    subjects = evaluation.subjects
    if not (is_finite := np.isfinite(subjects.values)).all():
        is_zero = ~is_finite & (subjects.converged | (not options.is_adaptive))
        if is_zero.any():
            detail = _describe_zero_likelihood(likelihood, internal, is_zero)
            raise MarglikError("zero_likelihood", detail, "/parameters")
    if not subjects.converged.all():
        failed = format_subjects(likelihood.labels[~subjects.converged])
        if subjects.errors is None:
            detail = f"The integrand of {failed} has no smooth mode, which {options.method} needs; use auto."
            raise MarglikError("not_converged", detail, "/integration/method")
        max_error = subjects.errors[~subjects.converged].max()
        outcome = f"only {max_error:.2g} was reached; ask for a tolerance above that"
        outcome = outcome if max_error < 1 else "no bound was reached"
        detail = f"The tolerance {options.tolerance:g} was not met for {failed}: {outcome}."
        raise MarglikError("tolerance_not_met", detail, "/integration/tolerance")
    if not np.isfinite(likelihood.compute_total(subjects.values)):
        raise MarglikError("zero_likelihood", "The total log-likelihood overflows a 64-bit float.", "/parameters")


def list_result_findings(likelihood: Likelihood, options: EvaluationOptions, evaluation: Evaluation) -> list[Finding]:
    subjects = evaluation.subjects
    treatment = "All were integrated" if options.is_adaptive else f"{options.method} uses only the highest"
    candidates = [
        (subjects.is_multimodal, "several_modes", f"The integrand has several modes. {treatment}."),
        (
            subjects.has_undefined_density & likelihood.model.predictor.can_be_undefined,
            "undefined_mean",
            "For some values of the effects the mean is undefined or outside the family's range. The density is taken "
            "as 0 there; write positive quantities as exp() of a parameter to exclude those values.",
        ),
    ]
    return [Finding(code, detail, tuple(likelihood.labels[mask])) for mask, code, detail in candidates if mask.any()]


def _describe_zero_likelihood(likelihood: Likelihood, internal: np.ndarray, is_zero: np.ndarray) -> str:
    """Name the subjects, and the first one's first row whose mean is 0 or undefined."""
    subjects = format_subjects(likelihood.labels[is_zero])
    detail = f"At these parameters the responses of {subjects} have a likelihood of 0."
    if not likelihood.model.predictor.can_be_undefined:
        return detail
    design, subject = likelihood.design, is_zero.argmax()
    scored = np.arange(len(design.y)) if design.scored is None else np.flatnonzero(design.scored)
    is_cause = ~(np.abs(likelihood.compute_typical_means(internal)) > 0)
    is_cause &= (design.starts[subject] <= scored) & (scored < design.starts[subject + 1])
    if design.censoring is not None:
        is_cause &= design.censoring[scored] != 1
    if not is_cause.any():
        return detail
    return (
        f"{detail} The mean in row {design.rows[scored[is_cause.argmax()]]} is 0 or undefined, as before a first dose "
        "or within a lag, and this error model has no density there. Mark the row with MDV 1 or leave its response "
        "empty, censor it, or use gaussian error with an additive part (residual_error: combined)."
    )
