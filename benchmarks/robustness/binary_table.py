"""A simulated table of any size for the model of the API's examples."""

import numpy as np
import polars as pl


def build_binary_table(subjects: int, seed: int = 1) -> bytes:
    """CSV with ten rows a subject."""
    rng = np.random.default_rng(seed)
    subject, treated = np.repeat(np.arange(subjects), 10), rng.integers(0, 2, 10 * subjects)
    latent = treated - 0.5 + 1.5 * rng.normal(size=subjects)[subject] + rng.logistic(size=10 * subjects)
    columns = {"id": subject, "treated": treated, "x": rng.normal(size=10 * subjects), "y": (latent > 0) * 1}
    return pl.DataFrame(columns).write_csv(float_precision=4).encode()
