"""Closed-form pharmacokinetics for pk1 and pk2, as the steps of a recurrence over a subject's dosing history.

`chain` solves one compartment, `compartments` builds both models from that solution, `doses` and `steps` define the
kinds of step, and `scheduling` chooses the sequence of steps for a design.
"""

from marglik.model.dynamics.scheduling import StepSchedule, build_schedule, find_nonsmooth_arguments
from marglik.model.dynamics.steps import build_steps

__all__ = ["StepSchedule", "build_schedule", "build_steps", "find_nonsmooth_arguments"]
