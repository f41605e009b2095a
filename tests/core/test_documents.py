import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from chordal.core.document import Document, dump

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=20), inner),
    max_leaves=10,
)


@pytest.mark.parametrize("text", ["01234", "12:30", "NO", "2027-03-14", "+4930123", "0x1F", "1_2"])
def test_a_value_that_is_no_plain_number_stays_as_typed(text):
    assert Document.parse(f"a: {text}", "file").data == {"a": text}


def test_plain_values_have_their_types():
    data = Document.parse("[0, -12, 5_000, .5, 1e3, yes, off, TRUE, ~]", "file").data
    assert repr(data) == "[0, -12, 5000, 0.5, 1000.0, True, False, True, None]"


@given(VALUES, st.sampled_from([None, 2, "\t"]))
@example(["\N{ROCKET}", 1e-05], "\t")
def test_json_means_what_it_means_to_a_json_parser(value, indent):
    assert Document.parse(json.dumps({"a": value}, indent=indent), "file").data == {"a": value}


@given(st.text("0123456789.eE-+_:NOno"))
@example("1e5")
def test_dumped_text_is_read_back_as_text(text):
    assert Document.parse(dump({"a": text}), "file").data == {"a": text}
