"""A workbook is read as Excel shows it."""

from datetime import datetime, time, timedelta

import openpyxl
import pytest

from sft_app.errors import InputError
from tests.data.views import END, chat, exchange, ids_of, marked, supervised

DAY = datetime(2024, 3, 5, 14, 7, 9)
SHOWN = [
    (0.15, "0%", "15%"),
    (0.12345, "0.00%", "12.35%"),
    (2134, "00000", "02134"),
    (2134, "00000-0000", "00000-2134"),
    (5551234567, r"\(000\)\ 000\-0000", "(555) 123-4567"),
    (0.1 + 0.2, "General", "0.3"),
    (1e-5, "General", "0.00001"),
    (2.5, "0", "3"),
    (0.5, "#.##", ".5"),
    (1234567.891, "#,##0.00", "1,234,567.89"),
    (5, "#,##0", "5"),
    (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
    (-3, "0.0\\ [$€-407]", "-3.0 €"),
    (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"??_);_(@_)', "-"),
    (2500000, '0.0,,"M"', "2.5M"),
    (99960, "0.00E+00", "1.00E+05"),
    (7, '0 "kg"', "7 kg"),
    (7, "@", "7"),
    (DAY, "d mmmm yyyy", "5 March 2024"),
    (DAY, "dd/mm/yy hh:mm:ss", "05/03/24 14:07:09"),
    (datetime(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
    (time(14, 7), "h:mm AM/PM", "2:07 PM"),
    (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
]


@pytest.fixture
def book():
    workbook = openpyxl.Workbook()
    workbook.active.title = "Rows"
    workbook.active.append(["question", "answer", "note"])
    return workbook


@pytest.fixture
def read(prepare, book, tmp_path):
    def save_and_read(**settings):
        book.save(tmp_path / "rows.xlsx")
        return prepare(tmp_path / "rows.xlsx", **settings)

    return save_and_read


def test_numbers_and_dates_read_as_they_are_shown(book, read):
    for row, (value, code, _) in enumerate(SHOWN, 2):
        book.active.append(["q", value])
        book.active.cell(row, 2).number_format = code
    assert supervised(read()) == [[text + END] for *_, text in SHOWN]


def test_an_expression_computes_with_the_number_that_a_cell_holds(book, read):
    for row, share in enumerate([0.149, 0.151], 2):
        book.active.append(["q", share])
        book.active.cell(row, 2).number_format = "0%"
    data = read(filter="answer > 0.15", format__response="{{ answer }} of 1000 is {{ (answer * 1000) | int }}")
    assert supervised(data) == [["15% of 1000 is 151" + END]]


@pytest.mark.parametrize(
    ("value", "code", "cause"),
    [("#N/A", "General", "error #N/A"), ("=1+1", "General", "no saved result"), (1.5, "# ?/?", "number format")],
)
def test_a_cell_that_cannot_be_read_is_a_bad_row_where_it_is_used(book, read, value, code, cause):
    book.active.append(["q", "a", value])
    book.active.append(["q", value])
    book.active["C2"].number_format = book.active["B3"].number_format = code
    with pytest.raises(InputError, match=f"xlsx:3: the cell in column 'answer' .*{cause}"):
        read()
    assert ids_of(read(bad_rows="skip").train) == ["data:1"]


def test_the_user_says_what_becomes_of_hidden_rows(book, read):
    for answer in "abc":
        book.active.append(["q", answer])
    book.active.row_dimensions[3].hidden = True
    with pytest.raises(InputError, match=r"xlsx:3: .*data\.hidden_rows=skip"):
        read()
    skipped = read(hidden_rows="skip")
    assert (supervised(skipped), skipped.rows) == ([["a" + END], ["c" + END]], {"read": 3, "hidden_rows": 1})
    assert len(read(hidden_rows="keep").train) == 3


def test_a_merged_cell_belongs_to_each_of_its_rows(book, read):
    book.active.append(["q", "a"])
    book.active.append([None, "b"])
    book.active.merge_cells("A2:A3")
    assert marked(read()) == [exchange("q", "a"), exchange("q", "b")]


def test_notes_and_hidden_sheets_are_passed_over_and_two_tables_need_a_choice(book, read, prepare, tmp_path):
    book.active.append(["q", "a"])
    book.create_sheet("Read me", 0).append(["Exported on Monday"])
    (more := book.create_sheet("More")).append(["question", "answer"])
    more.append([question := "which of the red cats runs over the hill", "b"])
    more.sheet_state = "hidden"
    assert supervised(read()) == [["a" + END]]
    more.sheet_state = "visible"
    with pytest.raises(InputError, match=r"'Rows', 'More'.*data\.sheet=NAME"):
        read()
    assert supervised(read(sheet="more")) == [["b" + END]]
    assert supervised(read(sheet="*")) == [["a" + END], ["b" + END]]
    with pytest.raises(InputError, match="no rows on a sheet 'Less'"):
        read(sheet="Less")
    clean = prepare([chat(question, "b"), chat("q", "a")], decontaminate=[str(tmp_path / "rows.xlsx")])
    assert ids_of(clean.train) == ["data:2"]
