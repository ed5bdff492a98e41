"""A definition's title and the user's own columns stay through loading, editing and saving."""

import csv
import random

import openpyxl
import pandas as pd
import pytest
from openpyxl.styles import Font

import workbench as wb

LINES = [
    ["My model, v2"],
    [],
    ["Owner", "Depth", "Module", "Name", "Options", "Notes"],
    ["", "0", "sequential", "", "", "the whole"],
    ["007", "1", "linear", "fc", "4, 3", 'says "hi", twice;\nin two lines'],
    ["", "", "", "", "", "The end"],
    ["Zoë", "1", "relu", "act", "", "-1.50"],
]
SUFFIXES = [".csv", ".tsv", ".xlsx"]


def write(file, lines):
    if file.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(file)
    else:
        with file.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream, delimiter="," if file.suffix == ".csv" else "\t").writerows(lines)
    return file


def read(file):
    if file.suffix == ".xlsx":
        values = openpyxl.load_workbook(file).active.values
        return [["" if cell is None else str(cell) for cell in line] for line in values]
    with file.open(newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream, delimiter="," if file.suffix == ".csv" else "\t"))


def without_options(lines):
    return [[cell for cell in (*line[:4], *line[5:]) if cell] for line in lines]


@pytest.mark.parametrize("target", SUFFIXES)
@pytest.mark.parametrize("source", SUFFIXES)
def test_every_format_keeps_them_in_every_other(tmp_path, source, target):
    table = wb.load(write(tmp_path / f"a{source}", LINES))
    for held in (table, wb.build(table), wb.table(wb.build(table))):
        wb.save(held, file := tmp_path / f"b{target}")
        assert without_options(read(file)) == without_options(LINES)
        assert wb.load(file).equals(table)


def test_they_follow_edits_in_pandas(tmp_path):
    table = wb.load(file := write(tmp_path / "a.csv", LINES)).iloc[[0, 2, 1]].copy()
    table.at["fc", "options"] = "4, 9"
    table.at["act", "name"] = "first"
    table["cost"] = [None, 1.5, 2]
    wb.save(table, file)

    title, _, header, *rows = read(file)
    assert (title, header) == (LINES[0], [*LINES[2], "cost"])
    assert [(row[0], row[3], row[6:]) for row in rows[2:]] == [
        ("Zoë", "first", ["1.5"]),
        ("007", "fc", ["2.0"]),
    ]
    assert wb.build(wb.load(file)).fc.out_features == 9


def test_they_outlive_new_options_and_do_not_hinder_pandas(tmp_path):
    table = wb.load(file := write(tmp_path / "a.csv", LINES))
    table["options"] = ["", "4, 9", ""]
    wb.save(table, file)
    assert without_options(read(file)) == without_options(LINES)
    table.to_parquet(other := tmp_path / "a.parquet")
    assert wb.build(pd.read_parquet(other)).fc.out_features == 9


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("seed", range(4))
def test_each_note_stays_with_its_row_through_any_edits(tmp_path, suffix, seed):
    rng, notes = random.Random(seed), {f"r{at}": f"note {at}" for at in range(8)}
    rows = [["1", "relu", name, "", note] for name, note in notes.items()]
    top = [["Title"], ["depth", "module", "name", "options", "notes"], ["0", "sequential"]]
    bench = wb.Workbench(file := write(tmp_path / f"a{suffix}", top + rows))
    for step in range(6):
        (one, other), new = rng.sample(sorted(notes), 2), f"n{step}"
        match rng.randrange(6):
            case 0:
                bench.move(one, before=other)
            case 1:
                bench.replace(one, "tanh")
            case 2:
                bench.rename(one, new)
                notes[new] = notes.pop(one)
            case 3:
                bench.remove(one)
                del notes[one]
            case 4:
                bench.insert("gelu", name=new, after=one)
                notes[new] = ""
            case 5:
                bench.remove(one)
                bench.undo()
        wb.save(bench.model, file)
        title, _, _, *rows = read(file)
        assert (title[0], {row[2]: row[4] for row in rows}) == ("Title", notes)


def test_a_shared_row_has_a_note_of_its_own(tmp_path):
    text = "depth,module,name,options,why\n0,sequential,,,\n1,relu,a,,one\n1,shared,b,a,two\n"
    (file := tmp_path / "a.csv").write_text(text)
    wb.save(wb.build(wb.load(file)), file)
    assert [line[4] for line in read(file)] == ["why", "", "one", "two"]


def test_a_text_file_keeps_its_separator_mark_and_line_ends(tmp_path):
    start = '\ufeffsep=;\r\n5" model\r\nModule;Depth;Cost;Args\r\n'
    (file := tmp_path / "a.csv").write_bytes(f"{start}relu;0;1,5;\r\n".encode())
    wb.save(wb.load(file), file)
    assert file.read_bytes().decode().startswith(start.replace("Args", "Args;name") + "relu;0;1,5;")


def test_a_workbook_keeps_its_other_sheets_formats_and_formulas(tmp_path):
    lines = [["depth", "module", "name", "options", "cost", "twice"], [0, "sequential"]]
    lines += [[1, "relu", "a", "", 3, "=E3*2"], [1, "tanh", "b", "", 4, "=E4*2"]]
    book = openpyxl.load_workbook(file := write(tmp_path / "a.xlsx", lines))
    book.active["E5"], book.active["E4"].font = "=SUM(E3:E4)", Font(bold=True)
    book.create_sheet("results")["A1"] = "=Sheet!E4"
    book.save(file)

    bench = wb.Workbench(file)
    bench.insert("gelu", after="a")
    wb.save(bench.model, file)

    page, results = openpyxl.load_workbook(file).worksheets
    assert [cell.value for cell in page["E"]] == ["cost", None, 3, None, 4, "=SUM(E3:E5)"]
    assert (page["F5"].value, page["E5"].font.bold) == ("=E5*2", True)
    assert results["A1"].value == "=Sheet!E5"


def test_a_new_note_is_no_formula(tmp_path):
    table = pd.DataFrame({"depth": [0], "module": ["relu"], "options": [""], "notes": ["=1+1"]})
    wb.save(table, text := tmp_path / "a.csv")
    wb.save(wb.load(text), book := tmp_path / "a.xlsx")
    assert read(text)[1][4] == "'=1+1"
    cell = openpyxl.load_workbook(book).active["E2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
