"""Execution of computations: deadlines, cancellation, threads, the cluster and caches."""
