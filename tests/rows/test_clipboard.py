"""Text pasted from a spreadsheet."""

import pytest

import workbench as wb
from workbench.rows.sheet import parse_clipboard


@pytest.mark.parametrize(
    "text",
    [
        "3\tlinear\t01\t4, 3\n3\trelu\t\t\n",
        '\ufeff3.0\tlinear\t01\t"4, 3"\r\n\t\t\t\r\n3\trelu',
        "linear\t01\t4, 3\nrelu",
        "\t\t1\tlinear\t01\t4, 3\n\t\t1\trelu",
        "My model\n\nOptions\tName\tMODULE\tnotes\n4, 3\t01\tlinear\twide\n\t\trelu",
        "path\tdepth\tmodule\tname\toptions\na\t1\tlinear\t01\t4, 3\nb\t1\trelu",
    ],
)
def test_rows_as_spreadsheets_copy_them(text):
    _, rows = parse_clipboard(text)
    assert [(r.module, r.name, r.args) for r in rows] == [
        ("linear", "01", (4, 3)),
        ("relu", "", ()),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [(" \n", "no rows"), ("1\trelu\n3\trelu", "Line 2: Its depth is 3"), ('1\t"relu', "quote")],
)
def test_bad_text_says_why(text, message):
    with pytest.raises(wb.TableError, match=message):
        parse_clipboard(text)
