"""Functions that the cluster's tests map over blocks, in a module that workers can import."""

import os

from marglik.execution.context import get_execution_context


def count_visit(block):
    block.visits = getattr(block, "visits", 0) + 1
    return os.getpid(), block.visits


def raise_error(block):
    raise ValueError(block.design.groupings[0].labels[0])


def get_settings(block):
    return get_execution_context().settings
