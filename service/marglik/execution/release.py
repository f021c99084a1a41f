"""The release identifier. Processes with equal identifiers build the same designs and compute the same numbers."""

import functools
from importlib.metadata import version

from marglik.execution.abort import RequestAbort, build_unavailable_error
from marglik.execution.source_digests import compute_package_digest


@functools.cache
def get_release() -> str:
    """Return the versions of marglik and its numerical libraries. Many commits share a version, hence the digest."""
    libraries = (f"{name} {version(name)}" for name in ("numpy", "scipy", "numba", "pyarrow"))
    return ", ".join([f"marglik {version('marglik')} (source {compute_package_digest()[:16]})", *libraries])


def build_release_error(service: str, worker: str) -> RequestAbort:
    return build_unavailable_error(
        f"The service runs {service}, but a worker runs {worker}. Start both from one image."
    )
