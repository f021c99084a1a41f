"""Conversion of narrow floats to float64."""

import numpy as np
import pyarrow as pa


def widen_floats(values: np.ndarray) -> np.ndarray:
    """Return the float64 nearest to each value's shortest decimal text.

    A plain cast makes the float32 24.1 into 24.100000381, which is later than a dose at 12.1 + 12.
    """
    if values.dtype == np.float32:
        return pa.array(values).cast(pa.string()).cast(pa.float64()).to_numpy()
    if values.dtype == np.float16:  # Arrow prints these with float32's digits
        distinct, indices = np.unique(values, return_inverse=True)
        return distinct.astype(str).astype(np.float64)[indices]
    return values.astype(np.float64, copy=False)
