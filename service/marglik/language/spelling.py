"""Equivalent spellings of a parameter's, term's or group's name: the formula's own, and the one that R prints."""

import re
import unicodedata
from collections.abc import Sequence

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# A number that follows a name or a closing parenthesis belongs to a level, in which 1.10 is not 1.1.
_TOKEN = re.compile(rf"""(?P<string>"[^"]*"|'[^']*')|(?<![\w.)])(?P<number>{_NUMBER})L?|\*\*|[()]""")
_EFFECT_PARAMETER = re.compile(r"(\w+\(.*\|)([^|]*)\)")


def normalize_name(name: str) -> str:
    """A key that is equal for `I(x*.5)` and `I(x * 0.5)`, and for `sd(1|id:visit)` and `sd(1|visit:id)`."""
    name = _remove_layout(name)
    if match := _EFFECT_PARAMETER.fullmatch(name):
        name = f"{match[1]}{normalize_group(match[2])})"
    depth = 0

    def normalize_token(token: re.Match[str]) -> str:
        nonlocal depth
        depth += (token[0] == "(") - (token[0] == ")")
        if depth <= 0:  # a level, which is text
            return token[0]
        if token["number"]:
            return f"{float(token['number']):.15g}"  # R prints 15 significant digits
        return f'"{token[0][1:-1]}"' if token["string"] else token[0].replace("**", "^")

    return _TOKEN.sub(normalize_token, name)


def normalize_group(name: str) -> str:
    """A key that is equal for `centre:id:visit` and lme4's `visit:(id:centre)`."""
    return ":".join(sorted(re.sub(r"[()]", "", _remove_layout(name)).split(":")))


def find_name(name: str, names: Sequence[str]) -> int | None:
    """The index of `name` in `names`, or else of its only equivalent spelling there."""
    if name in names:
        return names.index(name)
    key = normalize_name(name)
    matches = [index for index, candidate in enumerate(names) if normalize_name(candidate) == key]
    return matches[0] if len(matches) == 1 else None


def _remove_layout(name: str) -> str:
    return unicodedata.normalize("NFC", "".join(name.split())).replace("`", "")
