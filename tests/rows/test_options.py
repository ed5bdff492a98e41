import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.rows.options import format_options, parse_options, parse_value


@pytest.mark.parametrize(
    ("text", "args", "named"),
    [
        ("", (), {}),
        ("16, 32, kernel_size=3,", (16, 32), {"kernel_size": 3}),
        ("{'a': (1, 2), 'b': None}", (), {"a": (1, 2), "b": None}),
        ('{"a": [1, 2], "b": null, "c": false}', (), {"a": [1, 2], "b": None, "c": False}),
        ("padding=same, bias=FALSE", (), {"padding": "same", "bias": False}),
        ("padding=‘same’", (), {"padding": "same"}),
        ("in=3, lambda=-1e-3, @frozen=['w']", (), {"in": 3, "lambda": -1e-3, "@frozen": ["w"]}),
        ("a='b=1, c', d=torch.float16", (), {"a": "b=1, c", "d": torch.float16}),
        ("-inf", (-math.inf,), {}),
    ],
)
def test_option_text(text, args, named):
    assert parse_options(text) == (args, named)


@pytest.mark.parametrize(
    "text",
    [
        "1, 2)",
        "1) + (2",
        "1)(2",
        "a=1, a=2",
        "a=1, 2",
        "**{}",
        "*[1]",
        "2**9",
        "a.b",
        "{1: 2}",
        "-'a'",
        "(" * 500,
    ],
)
def test_bad_text_is_refused(text):
    with pytest.raises(wb.TableError):
        parse_options(text)


def test_text_is_never_run(tmp_path):
    with pytest.raises(wb.TableError, match="plain values"):
        wb.build([(0, "linear", "", f"open({str(tmp_path / 'proof')!r}, 'w'), 3")])
    assert not list(tmp_path.iterdir())


def test_several_values_make_a_tuple():
    assert parse_value("3, 5") == parse_value("(3, 5)") == (3, 5)
    assert parse_value("3") == 3


literals = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
    max_leaves=5,
)


@given(st.dictionaries(st.from_regex(r"@?[a-z_]{1,8}", fullmatch=True), literals, max_size=4))
def test_printed_options_parse_back(options):
    assert parse_options(format_options(options)) == ((), options)


@given(st.text("ab1.,=()[]{}:'\"-*@ \n\\#\0", max_size=20))
def test_any_text_gives_options_or_a_table_error(text):
    try:
        args, named = parse_options(text)
    except wb.TableError as error:
        message = str(error)
    else:
        message = None
        assert isinstance(args, tuple)
        assert all(isinstance(key, str) for key in named)
    assert message != ""


def test_spaces_copied_from_a_page_are_spaces_except_in_a_string():
    assert parse_options("4,\xa08,\u2009mode\xa0=\xa0'a\xa0b'") == ((4, 8), {"mode": "a\xa0b"})
