"""A definition that was typed by hand gives the model that was meant, or says what is unclear."""

import random

import pandas as pd
import pytest
from torch import nn

import workbench as wb

HEADER = "depth,module,name,options"


@pytest.fixture
def load(tmp_path):
    def load(header, row):
        (file := tmp_path / "m.csv").write_text(f"{header}\n0,sequential\n{row}\n")
        return wb.build(wb.load(file))[0]

    return load


@pytest.mark.parametrize(
    ("header", "row", "meant"),
    [
        ("depth,module,name,args", "1,drop,d,0.1", nn.Dropout(0.1)),
        ("depth,module,name,Arguments", "1,maxpool2d,p,3, stride=1", nn.MaxPool2d(3, 1)),
        (f"{HEADER},notes", "1,maxpool2d,p,3, stride=1", nn.MaxPool2d(3, 1)),
        (f"{HEADER},notes", "1,maxpool2d,p,3, stride=1,keeps the size", nn.MaxPool2d(3, 1)),
        (f"{HEADER},notes", "1,maxpool2d,p,3, stride=1, small, cheap", nn.MaxPool2d(3, 1)),
        (f"{HEADER},notes", "1,maxpool2d,p,(3, 2), 1,", nn.MaxPool2d((3, 2), 1)),
        (f"{HEADER},notes", '1,maxpool2d,p,"3",stride=1', nn.MaxPool2d(3)),
        (f"{HEADER},notes", "1,drop,d,0.1,try more", nn.Dropout(0.1)),
        ("depth,module,name,notes", "1,drop,d,against overfitting", nn.Dropout()),
    ],
)
def test_the_options_are_found(load, header, row, meant):
    assert repr(load(header, row)) == repr(meant)


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("depth,module,name,settings", "1,drop,d,0.1", "rename that column"),
        ("depth,module,name,notes", "1,drop,d,p=0.1", "rename that column"),
        ("depth,module,name,parms", "1,drop,d,0.1", "rename that column"),
        ("depth,module,name", "1,drop,d,0.1", "more cells than the header"),
        (f"{HEADER},args", "1,drop,d,,0.1", "two columns"),
        (f"{HEADER},notes", "1,maxpool2d,p,3,stride=1", "quotes around the options"),
        (f"{HEADER},notes", "1,maxpool2d,p,3,1", "quotes around the options"),
        (HEADER, "1,leakyrelu,negative_slope=1", "looks like options"),
        (HEADER, "1,maxpool2d,3,2", "its name or its first option"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(load, header, row, cause):
    with pytest.raises(wb.TableError, match=cause) as caught:
        load(header, row)
    assert caught.value.row == 3


def test_pandas_reading_of_such_a_file_is_not_misread_either():
    rows = {"depth": [0], "module": ["maxpool2d"]}
    assert wb.build(pd.DataFrame(rows | {"args": ["3, 1"]})).stride == 1
    with pytest.raises(wb.TableError, match="rest of its options"):
        wb.build(pd.DataFrame(rows | {"options": ["3"], "notes": [" stride=1"]}))


def test_unquoted_options_are_never_misread(load):
    rng, built = random.Random(0), 0
    cases = [
        ("maxpool2d", ["3", "1"], nn.MaxPool2d(3, 1)),
        ("maxpool2d", ["(3", "2)", "stride=1", "padding=1"], nn.MaxPool2d((3, 2), 1, 1)),
        ("conv2d", ["1", "2", "3", "2", "bias=False"], nn.Conv2d(1, 2, 3, 2, bias=False)),
        ("leakyrelu", ["0.2", "True"], nn.LeakyReLU(0.2, True)),
        ("upsample", ["None", "2.0", "bilinear"], nn.Upsample(None, 2.0, "bilinear")),
        ("drop", ["0.1"], nn.Dropout(0.1)),
    ]
    for _ in range(200):
        (module, options, meant), comma = rng.choice(cases), rng.choice([",", ", "])
        own = rng.choice([["notes"], ["owner"], ["notes", "owner"]])
        notes = [rng.choice(["", "fine", "two words"]) for _ in own[: rng.randint(0, 2)]]
        row = comma.join(["1", module, "x", rng.choice([",", ", "]).join(options), *notes])
        try:
            found = load(",".join([HEADER, *own]), row)
        except wb.TableError:
            continue
        assert repr(found) == repr(meant), (own, row)
        built += 1
    assert built > 100
