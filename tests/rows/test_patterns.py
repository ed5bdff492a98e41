"""Patterns that stand for several paths."""

import fnmatch
import random

import pytest

from workbench import TableError
from workbench.rows.patterns import expand

ROWS = ["", "net", "net.0", "net.0.out", "net.0.attention", "net.0.attention.out", "net.1"]
ROWS += ["net.1.out", "net.10", "a*b", "axb", "input:0"]
OPERATIONS = [":relu", ":relu_2", ":relu6", "net.0:add", "net.0.attention:add", "net.0:relu"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("net.*", "net.0 net.1 net.10"),
        ("net.?", "net.0 net.1"),
        ("net.[1-9]*", "net.1 net.10"),
        ("net.[!0]", "net.1"),
        ("net.*.out", "net.0.out net.1.out"),
        ("net.**.out", "net.0.out net.0.attention.out net.1.out"),
        ("*.out", "net.0.out net.0.attention.out net.1.out"),
        ("n*attention", "net.0.attention"),
        ("a*b", "a*b"),
        ("input:*", "input:0"),
        ("*:relu", ":relu :relu_2 net.0:relu"),
        ("*:relu_2", ":relu_2"),
        (":relu", ":relu"),
        ("net.*:add", "net.0:add"),
        ("net.0:*", "net.0:add net.0:relu"),
    ],
)
def test_what_a_pattern_matches(pattern, expected):
    assert expand([pattern], ROWS, OPERATIONS) == expected.split()


@pytest.mark.parametrize("seed", range(20))
def test_doubled_stars_match_as_fnmatch_does(seed):
    rng = random.Random(seed)
    rows = [".".join(rng.choices(["a", "ab", "1", "(b+"], k=rng.randint(1, 4))) for _ in range(30)]
    at = rng.randrange(len(row := rng.choice(rows)))
    pattern = row[:at] + "**" + row[at + rng.randint(0, 4) :]
    assert set(expand([pattern], rows)) == set(fnmatch.filter(rows, pattern))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("*.fc", "No row matches"),
        ("*:gelu", "No operation matches"),
        ("net.0:ad", "did you mean 'net.0:add'"),
        ("net.[9-1]", "bad character range"),
    ],
)
def test_a_path_that_names_nothing_is_refused(path, message):
    with pytest.raises(TableError, match=message):
        expand(["net", path], ROWS, OPERATIONS)
