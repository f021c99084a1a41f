"""The limit on the size of a response."""

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context


def require_response_size(number_count: int, remedy: str, pointer: str) -> None:
    """Raise `too_large` for a response whose size is a product of the request's sizes, and so has its own limit."""
    if number_count > (limit := get_execution_context().settings.max_reply_numbers):
        detail = (
            f"The response would hold {number_count:,} numbers, and the limit is {limit:,}. "
            f"{remedy}, or raise MARGLIK_MAX_REPLY_NUMBERS."
        )
        raise MarglikError("too_large", detail, pointer)
