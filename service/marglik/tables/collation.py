"""The sort order of text in R under en_US: the Unicode Collation Algorithm with non-ignorable punctuation.

Strings are compared by base characters, then by accents, then by case (Unicode Technical Standard 10, section 1.1).
The weights cover the accented letters of European Latin alphabets and the symbols common in labels. Any other
character sorts by its general category and then by the code point of its compatibility decomposition.
"""

import unicodedata
from collections.abc import Collection

# In ascending order, as ICU sorts them. \u2010 to \u2014 are dashes, \u2018 to \u201d quotes, \u2212 is the minus sign.
_SYMBOL_ORDER = (
    "\t\n\v\f\r _-\u2010\u2012\u2013\u2014,;:!¡?¿.·'\u2018\u2019\"\u201c\u201d«»()[]{}§¶@*/\\&#%‰†‡•"
    "`^°©®←→↑↓+±÷\xd7<=>¬|¦~\u2212\u2044√∞≈≤≥¤¢$£¥€"
)
# Acute, grave, breve, circumflex, caron, ring, diaeresis, double acute, tilde, dot, stroke, cedilla, ogonek, macron.
_ACCENT_ORDER = "\u0301\u0300\u0306\u0302\u030c\u030a\u0308\u030b\u0303\u0307\u0338\u0327\u0328\u0304"
# Letters that Unicode does not decompose, but that collation treats as accented. \u036f sorts after other accents.
_EXPANSIONS = str.maketrans(
    {"ø": "o\u0338", "ł": "l\u0335", "đ": "d\u0335", "ħ": "h\u0335", "ð": "d\u036f", "æ": "a\u036fe", "œ": "o\u036fe"}
    | {"ß": "s\u036fs"}
)
# Letters of their own that sort directly after another: Turkish dotless i, and Cyrillic short i.
_PRECEDING_LETTERS = {"\u0131": "i", "й": "и"}
_CATEGORY_ORDER = "ZPSN"  # separators, punctuation, symbols, numbers; letters follow


def sort_texts(texts: Collection[str]) -> list[str]:
    """Return `texts` in collation order, with ties in code point order."""
    weights = {ord(character): _compute_weights(character) for character in set().union(*texts)}
    tables = [{code: weight[strength] for code, weight in weights.items()} for strength in range(3)]
    return sorted(texts, key=lambda text: (*map(text.translate, tables), text))


def _compute_weights(character: str) -> tuple[str, str, str]:
    """Return the character's primary (base), secondary (accent) and tertiary (case) weights, as sortable strings."""
    if preceding := _PRECEDING_LETTERS.get(character.lower()):
        return _compute_weights(preceding)[0] + "9", "\0", str(2 * character.isupper())
    primary = secondary = tertiary = ""
    decomposed = unicodedata.normalize("NFKD", character)
    is_variant = decomposed != unicodedata.normalize("NFD", character)  # such as a superscript or a ligature
    for cased in decomposed:
        for part in cased.lower().translate(_EXPANSIONS):
            category = unicodedata.category(part)
            if part in _SYMBOL_ORDER:
                primary += "0" + chr(_SYMBOL_ORDER.index(part))
            elif category in ("Cc", "Cf"):  # control and format characters are ignorable
                continue
            elif unicodedata.combining(part):
                secondary += chr(1 + _ACCENT_ORDER.index(part)) if part in _ACCENT_ORDER else part
                continue
            else:
                primary += str(1 + (_CATEGORY_ORDER + category[0]).index(category[0])) + part
            secondary += "\0"
            tertiary += str(2 * cased.isupper() + is_variant)
    return primary, secondary, tertiary
