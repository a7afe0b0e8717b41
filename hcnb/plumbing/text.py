"""What people save and type: the encoding of a file, and the number that a text spells."""

import re
from collections.abc import Iterable
from decimal import Decimal

import charset_normalizer

# The digits before the decimal mark may be in groups of three, as in 1,234.5 or 1.234,5 or 1 234,5.
_NUMBER = r"""
    (?P<sign> [-+\u2212]? )
    (?P<whole> \d* | [1-9]\d?\d? ([{other}'\u2019\s]\d\d\d)+ )
    (?P<fraction> [{mark}]\d* )?
    (?P<exponent> [eE][-+]?\d\d?\d? )?
    (?P<percent> \s*% )?
"""
_NUMBER_WITH = {
    ".": re.compile(_NUMBER.format(mark=".", other=","), re.VERBOSE),
    ",": re.compile(_NUMBER.format(mark=",", other="."), re.VERBOSE),
}


def encoding_of(saved: bytes) -> str:
    """UTF-8, UTF-16 or Excel's Windows-1252: the first of them that these bytes are valid in."""
    # The library rejects an encoding if a sample of the text does not read like prose, and a table
    # of ids seldom does. With `chunk_size=0` it takes no sample.
    found = charset_normalizer.from_bytes(
        saved,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    if found is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    return found.encoding.replace("utf_8", "utf_8_sig")  # which drops a byte-order mark


def read_number(text: str, mark: str | None = None) -> Decimal | None:
    """The number that a text spells, or None. `mark` is its decimal mark, if that is known.

    With no `mark`, 1.234 has a decimal point as usual, and 1,234 is too unclear to be read.

    >>> [str(read_number(text)) for text in ("5%", "0,5", "1.234,5", "1.234", "1,234", "high")]
    ['0.05', '0.5', '1234.5', '1.234', 'None', 'None']
    """
    mark = mark or decimal_mark([text])
    if mark is None and "," in text:
        return None
    parts = _NUMBER_WITH[mark or "."].fullmatch(text.strip())
    if parts is None:
        return None
    whole = re.sub(r"\D", "", parts["whole"])
    fraction = (parts["fraction"] or "")[1:]
    if not (whole or fraction):
        return None
    sign = parts["sign"].replace("\u2212", "-")
    number = Decimal(f"{sign}{whole}.{fraction}{parts['exponent'] or ''}")
    return number / 100 if parts["percent"] else number


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark that these numbers show. It is None if they show neither, or both."""
    shown = set()
    for text in texts:
        fitting = [mark for mark, form in _NUMBER_WITH.items() if form.fullmatch(text.strip())]
        if len(fitting) == 1:
            shown.update(fitting)
    return shown.pop() if len(shown) == 1 else None
