"""Quotes escaped with a backslash, as R's write.table writes them."""

import re


def _compile_grammar(quoted_content: bytes) -> re.Pattern[bytes]:
    """Match text in which every quote belongs to a quoted cell, which has a delimiter or line end on each side."""
    cell = rb'(?<![^\t;,| \r\n])"(?:%b)*+"(?![^\t;,| \r\n])' % quoted_content
    return re.compile(rb'(?:\xef\xbb\xbf"[^"]*+")?(?:[^"]*+%b)*+[^"]*+' % cell)


_DOUBLED_QUOTES = _compile_grammar(rb'[^"]++|""')
_ESCAPED_QUOTES = _compile_grammar(rb'[^"\\]++|\\"?+')


def normalize_quotes(data: bytes) -> bytes:
    """Double the escaped quotes, unless the text is valid as it is: a cell may end in a backslash."""
    if b"\\" in data and b'\\"' in data and not _DOUBLED_QUOTES.fullmatch(data) and _ESCAPED_QUOTES.fullmatch(data):
        return data.replace(b'\\"', b'""')
    return data
