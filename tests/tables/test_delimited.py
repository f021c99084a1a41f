import csv
import io
import random

import numpy as np
import pytest

from marglik.tables.files import read_file
from marglik.tables.inline import read_csv
from tests.errors import assert_raises_error, override_settings

CLEAN = "id,dose,arm\n1,0.5,é\n1,1.25,b\n2,,b\n"
EQUIVALENT_LAYOUTS = {
    "semicolons": "\ufeffid;dose;arm\r\n1;0,5;é\r\n1;1,25;b\r\n2;;b\r\n",
    "tabs": "id\tdose\tarm\n1\t0,5\té\n1\t1,25\tb\n2\t.\tb",
    "spaces": "  id  dose arm \n  1   0.5  é\n\n  1\t 1.25 b  \n  2   NA   b\n",
    "spaces and decimal commas": "id dose arm\n1 0,5 é\n1 1,25 b\n2 NA b\n",
    "quoted decimal commas": 'id,dose,arm\n1,"0,5",é\n1,"1,25",b\n2,,b\n',
    "padded quotes": '"id", "dose", "arm"\n1, 0.5, "é"\n1, 1.25, "b"\n2, , "b"\n',
    "carriage returns": CLEAN.replace("\n", "\r"),
    "titles": "Trial 7, final\nExported,2024,\n,,\n" + CLEAN + ",,\n \n",
    "title above spaces": "Export of trial 7 by site\nid dose arm\n1 0.5 é\n1 1.25 b\n2 NA b\n",
    "sep": "sep=;\n" + CLEAN.replace(",", ";"),
    "comments": "# dose in mg, arm as given, ids\n# 1, 2, 3\n" + CLEAN,
    "hash": "# a note\n#" + CLEAN,
    "hash and spaces": "# id dose arm\n1 0.5 é\n1 1.25 b\n2 . b\n",
    "write.csv": '"","id","dose","arm"\n"1",1,0.5,"é"\n"2",1,1.25,"b"\n"3",2,NA,"b"\n',
    "write.table": '"id" "dose" "arm"\n"1" 1 0.5 "é"\n"2" 1 1.25 "b"\n"3" 2 NA "b"\n',
    "trailing separators": "id,dose,arm\n1,0.5,é,\n1,1.25,b,\n2,,b,\n",
    "repeated and empty names": "id,dose,arm,n,n,\n1,0.5,é,,,\n1,1.25,b,,,\n2,,b,,,\n",
    "notes": 'id,dose,arm,note\n1,0.5,é,"a; b\nc ""d"""\n1,1.25,b,5\' 3"\n2,,b,#N/A\n',
}


def assert_expected_columns(table):
    np.testing.assert_array_equal(table.read_numbers("dose"), [0.5, 1.25, np.nan])
    for name, expected in ("id", ["1", "1", "2"]), ("arm", ["é", "b", "b"]):
        codes, texts = table.read_labels(name)
        assert texts[codes].tolist() == expected


@pytest.mark.parametrize("name", EQUIVALENT_LAYOUTS)
def test_layouts(name):
    assert_expected_columns(read_csv(EQUIVALENT_LAYOUTS[name]))


@pytest.mark.parametrize("name", ["spaces", "padded quotes", "notes"])
def test_rows_across_blocks(name, monkeypatch):
    monkeypatch.setattr("marglik.tables.delimited._BLOCK_BYTES", 28)
    assert_expected_columns(read_csv(EQUIVALENT_LAYOUTS[name]))


@pytest.mark.parametrize("name", EQUIVALENT_LAYOUTS)
def test_layouts_in_chunks(name, monkeypatch):
    monkeypatch.setattr("marglik.tables.splitting._CHUNK_BYTES", 1)
    assert_expected_columns(read_csv(EQUIVALENT_LAYOUTS[name]))


@pytest.mark.parametrize("seed", range(60))
def test_a_chunk_boundary_inside_quotes_changes_no_cell(seed, monkeypatch):
    rng, text = random.Random(seed), io.StringIO()
    notes = ["a", "b\nc", "d\n", "\n\ne", 'f"\r\n"', "g,\n,,,h"] if seed % 3 else ["a", "b\nc,d,e,f"]
    rows = [[str(i), *rng.choices(notes, [12] + [1] * (len(notes) - 1), k=2)] for i in range(30)]
    csv.writer(text, lineterminator=rng.choice(["\n", "\r\n"])).writerows([["id", "note", "more"], *rows])
    monkeypatch.setattr("marglik.tables.splitting._CHUNK_BYTES", rng.randrange(1, 120))
    table = read_csv(text.getvalue())
    assert [table.column(k).cells.to_pylist() for k in range(3)] == [list(cells) for cells in zip(*rows, strict=True)]


def test_the_rest_of_a_split_cell_is_not_read_as_a_row(monkeypatch):
    monkeypatch.setattr("marglik.tables.splitting._CHUNK_BYTES", 1)
    with assert_raises_error("invalid_data", "quote in row 2"):
        read_csv('id,note\n1,a\n2,"b\n3,c\n4,d\n')


def test_chunks_keep_row_numbers_and_the_row_limit(monkeypatch):
    monkeypatch.setattr("marglik.tables.splitting._CHUNK_BYTES", 50)
    text = "id,x,y\n" + "1,2,3\n" * 100
    with assert_raises_error("invalid_data", "row 101"):
        read_csv(text + " \n1,2\n1,2,3\n")
    with override_settings(max_rows=99), assert_raises_error("too_large", "99 rows"):
        read_csv(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be", "utf-32"])
def test_encodings(encoding):
    assert_expected_columns(read_file(CLEAN.encode(encoding)))


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("", "no header"),
        ("id,x,y\n1,2,3\n\n1,2\n1,2,3\n", "row 2"),
        ("id,x,y\n1,2,3\n1,2,5,3\n", "row 2"),
        ("id,x,y\n1,0,5,1\n2,1,5,0\n", "decimal commas"),
        ('id,x,note\n1,2,"a\n1,3,b\n2,4,c\n', "quote in row 1"),
        ('id,x\n1,"1,234"\n2,12\n', "thousands"),
        ("id;x;z\n1;1.234;0,5\n2;12;1,5\n", "thousands"),
        ("id,x\n1,2\n#1,3\n", "row 2"),
        ("id,x\n1,2\n2,3\nTotal,5\n", "total"),
    ],
)
def test_ambiguous_text_is_refused(text, mention):
    with assert_raises_error("invalid_data", mention):
        read_csv(text).read_numbers("x")


def test_dialect_detection_ignores_control_characters_in_a_title():
    text = 'Ti\b\0\0\0;\uff0d\n"id";treated;y\r\n1;0,5;1\r\n2;1,25;#N/A\r\n'
    assert read_file(text.encode("utf-16")).read_numbers("treated").tolist() == [0.5, 1.25]


def test_titles_do_not_decide_the_delimiter():
    text = "Trial 7, final\nSite A, Berlin\nid;x;y;z;note\n" + "7;4.98;7.78;4.92;a b c\n" * 30
    assert read_csv(text).read_numbers("x").tolist() == [4.98] * 30


def test_three_decimals_among_semicolons():
    assert read_csv("id;x\n1;1,234\n").read_numbers("x").tolist() == [1.234]


def test_row_limit():
    with override_settings(max_rows=2), assert_raises_error("too_large"):
        read_csv(CLEAN)


def test_random_tables_in_random_dialects():
    rng = random.Random(1)
    for _ in range(300):
        delimiter, mark = rng.choice(",;\t "), rng.choice(".,")
        row_count, column_count = rng.choice([1, 2, 5, 40]), rng.randint(1, 4)
        values = [[rng.randint(-999, 999) / 100 for _ in range(column_count)] for _ in range(row_count)]
        notes = rng.choice([["a"], ["a b c", "d e"], ["a, b", "c"], ["a; b"], ["it's", 'a "b"']])
        text = io.StringIO()
        text.write(rng.choice(["", "Export of trial 7\n\n", "# made by hand, 2024\n"]))
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerow(["id", *(f"x{k}" for k in range(column_count)), "note"])
        writer.writerows([1, *(str(v).replace(".", mark) for v in row), rng.choice(notes)] for row in values)
        table = read_csv(text.getvalue())
        assert [table.read_numbers(f"x{k}").tolist() for k in range(column_count)] == np.transpose(values).tolist()


@pytest.mark.parametrize("delimiter", " ,\t;")
@pytest.mark.parametrize("note", ['say "hi", then go', '5" tall', '5"', '"', "C:\\data\\"])
def test_quotes_escaped_by_write_table(delimiter, note):
    cell = '"' + note.replace('"', '\\"') + '"'
    rows = [['"note"', '"x"'], ['"1"', cell, "0.5"], ['"2"', '"b"', "1.5"]]
    table = read_csv("".join(delimiter.join(row) + "\n" for row in rows))
    assert (table.read_labels("note").texts.tolist(), table.read_numbers("x").tolist()) == ([note, "b"], [0.5, 1.5])


def test_unquoted_row_names_among_decimal_points():
    assert read_csv("id,x\n1,7,0.5\n2,7,1.5\n").read_numbers("id").tolist() == [7, 7]
