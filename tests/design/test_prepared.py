import weakref
from dataclasses import dataclass, replace

import numpy as np

from marglik.design.prepared import PreparedDataOwner


@dataclass(frozen=True)
class Vector(PreparedDataOwner):
    values: np.ndarray


def compute_power(vector, exponent):
    return vector.values**exponent


def test_prepared_data_is_built_once_for_each_argument_and_not_copied():
    vector = Vector(np.array([2, 3]))
    assert vector.get_prepared(compute_power, 2) is vector.get_prepared(compute_power, 2)
    assert vector.get_prepared(compute_power, 3).tolist() == [8, 27]
    assert replace(vector, values=np.array([5])).get_prepared(compute_power, 2).tolist() == [25]


def test_prepared_data_is_freed_with_its_owner():
    vector = Vector(np.array([2, 3]))
    reference = weakref.ref(vector.get_prepared(compute_power, 2))
    assert reference() is not None
    del vector
    assert reference() is None
