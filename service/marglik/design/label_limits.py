"""Limits on text that a design repeats: a level in each coefficient's name, a label in each inner group's."""

from collections.abc import Iterable

from marglik.errors import MarglikError
from marglik.tables.cells import quote_text

# Longer than any practical identifier. It bounds the size of messages and findings that quote a label.
MAX_LABEL_LENGTH = 1_000
# Labels built from several columns may total this much (64 MB), or more if they are short on average.
_MAX_JOINED_CHARACTERS = 2**26
_MAX_MEAN_JOINED_LENGTH = 128  # three UUIDs
# A response repeats each name about twenty times. This allows the default 2,000 coefficients 1,000 characters each.
MAX_NAME_CHARACTERS = 2_000_000


def check_label_lengths(column: str, labels: Iterable[str], pointer: str) -> None:
    if (length := max(map(len, labels), default=0)) > MAX_LABEL_LENGTH:
        raise MarglikError(
            "too_large",
            f"{quote_text(column)} has a level or label of {length:,} characters, and the limit is "
            f"{MAX_LABEL_LENGTH:,}. Recode the column with shorter labels.",
            pointer,
        )


def check_joined_length(group: str, character_count: int, group_count: int) -> None:
    if character_count > (limit := max(_MAX_JOINED_CHARACTERS, _MAX_MEAN_JOINED_LENGTH * group_count)):
        raise MarglikError(
            "too_large",
            f"The labels of the {group_count:,} groups of {quote_text(group)} would total {character_count:,} "
            f"characters, and the limit is {limit:,}. Recode the grouping columns with shorter labels.",
            "/data",
        )
