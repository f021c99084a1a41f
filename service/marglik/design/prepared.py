"""Ownership of data that is derived once from a design or a block, and reused by every evaluation."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Self


class PreparedDataOwner:
    """A mixin for an object that does not change. Its prepared data is freed with it, and no copy inherits that."""

    @functools.cached_property
    def _prepared(self) -> dict[Hashable, Any]:
        return {}

    def get_prepared[Value, *Args](self, build: Callable[[Self, *Args], Value], *args: *Args) -> Value:
        """Return `build(self, *args)`, computed on first use. Threads that race may each compute it.

        `build` and `args` are the key, so `build` must not be a new closure on each call. The value must not refer to
        `self`: a reference cycle would keep the arrays of both until the next garbage collection.
        """
        key = build, args
        if key not in self._prepared:
            self._prepared.setdefault(key, build(self, *args))
        return self._prepared[key]
