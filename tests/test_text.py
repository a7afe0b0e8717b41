from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcnb.plumbing.text import decimal_mark, encoding_of, read_number

WESTERN = st.characters(codec="cp1252", exclude_categories=["Cc"])


@given(st.text(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_read_however_little_it_looks_like_prose(text, encoding):
    saved = f"id\n{text}".encode(encoding)
    assert saved.decode(encoding_of(saved)) == f"id\n{text}"


@given(st.text(WESTERN))
def test_windows_1252_is_read(text):
    saved = f"café,{text}".encode("cp1252")
    assert saved.decode(encoding_of(saved)) == f"café,{text}"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_file_may_start_with_any_character(encoding):
    for first in bytes([*range(1, 128), *range(160, 256)]).decode("cp1252"):
        saved = f"{first} café".encode(encoding)
        assert saved.decode(encoding_of(saved)) == f"{first} café"


@given(
    st.decimals(-(10**9), 10**9, places=2),
    st.sampled_from([",.", ".,", " ,", "\xa0,", "'.", "_.", "_,"]),
)
def test_a_number_is_read_with_any_marks(number, marks):
    text = f"{number:,f}".translate(str.maketrans(",.", marks)).replace("_", "")
    assert read_number(text) == number
    assert read_number(f"{text} %") == number / 100


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_plain_number_is_read_as_python_reads_it(number):
    assert float(read_number(repr(number))) == number


@pytest.mark.parametrize(
    "text", ["", ".", "-", "%", "e5", "1,234", "1.2.3", "1,23,4", "1 2", "nan"]
)
def test_anything_else_is_no_number(text):
    assert read_number(text) is None


def test_other_numbers_settle_an_unclear_one():
    assert read_number("1,234", decimal_mark(["1,234", "0,125"])) == Decimal("1.234")
    assert read_number("1,234", decimal_mark(["1,234", "2.5"])) == 1234
    assert read_number("1.234", decimal_mark(["1.234", "1.234,5"])) == 1234
    assert decimal_mark(["1,234", "7"]) is decimal_mark(["0,5", "0.5"]) is None
