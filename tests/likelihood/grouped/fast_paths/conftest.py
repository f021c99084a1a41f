import pytest

from marglik.likelihood.grouped.likelihood import GroupedLikelihood


@pytest.fixture
def algorithms(monkeypatch):
    """The names of the algorithms that have run since the set was last cleared."""
    names, evaluate = set(), GroupedLikelihood.evaluate

    def evaluate_and_record(*arguments, **keywords):
        evaluation = evaluate(*arguments, **keywords)
        names.update(evaluation.algorithms)
        return evaluation

    monkeypatch.setattr(GroupedLikelihood, "evaluate", evaluate_and_record)
    return names
