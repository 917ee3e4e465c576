"""Tables and cells, as spreadsheets save them and people type them."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from temporal_id.cli.batch.object_info import Widget
from temporal_id.cli.batch.table import read_cell, read_table

TABLE = 'name,prompt,seed\nZoë,"waves, then ""bows""",1\ncafé,"two\nlines",\n'
EXPECTED_CELLS = [
    {"name": "Zoë", "prompt": 'waves, then "bows"', "seed": "1"},
    {"name": "café", "prompt": "two\nlines"},
]
SEED = Widget("seed", "INT", {"min": 0, "max": 2**64 - 1})
SECONDS = Widget("seconds", "FLOAT", {"min": 0.01, "max": 3600})
CFG = Widget("cfg", "FLOAT", {"min": 0, "max": 100})
LORA = Widget("lora_name", "COMBO", {"options": ["wan\\Hero.safetensors", "b.safetensors"]})
SWITCH = Widget("switch", "BOOLEAN", {})
SHOTS = Widget("shots", "STRING", {})


@pytest.fixture(scope="module")
def read_rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "jobs.csv"

    def read_content(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, lambda cell: cell in ("name", "prompt", "seed"), **options)[1]

    return read_content


def format_csv(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def replace_delimiter(delimiter):
    return format_csv(csv.reader(io.StringIO(TABLE)), delimiter)


VARIANTS = {
    "plain": TABLE,
    "Excel's CSV UTF-8": replace_delimiter(",").encode("utf-8-sig"),
    "tabs": replace_delimiter("\t"),
    "carriage returns": TABLE.replace("\n", "\r"),
    "sep line": "sep=;\n" + replace_delimiter(";"),
    "title and empty rows": f"Spring; all takes,,\n,,\n{TABLE},,\n\n",
    "repeated header": TABLE + "name,prompt,seed\n",
    "index": ',name,prompt,seed,,\n0,Zoë,"waves, then ""bows""",1,,\n1,café,"two\nlines"\n2,,',
    "spaces": 'name , prompt , seed\nZoë , "waves, then ""bows""", 1\ncafé, "two\nlines"',
    "comment": TABLE + "# more tomorrow,,\n",
    "Markdown": replace_delimiter("|").replace("\n", "\n---|:--|--:\n", 1),
    "code fence": f"```csv\n{TABLE}```\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_the_same_rows(read_rows, variant):
    assert [row.cells for row in read_rows(VARIANTS[variant])] == EXPECTED_CELLS


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1250", "śpiewa w łodzi"),
        ("cp1251", "она идёт"),
        ("cp1252", "café"),
        ("mac_roman", "café"),
        ("gbk", "她在海边散步"),
        ("utf-16", "café"),
    ],
)
def test_other_encodings_are_never_guessed(read_rows, encoding, prompt):
    content = f"name;prompt\r\na;{prompt}\r\n".encode(encoding)
    with pytest.raises(ValueError, match=r"CSV UTF-8.*--encoding"):
        read_rows(content)
    assert read_rows(content, encoding=encoding)[0].cells == {"name": "a", "prompt": prompt}


def test_unknown_encoding_is_named(read_rows):
    with pytest.raises(ValueError, match="unknown encoding: polish"):
        read_rows(TABLE, encoding="polish")


def test_rows_are_numbered_as_in_a_spreadsheet(read_rows):
    assert [row.number for row in read_rows(f"Title\n\n{TABLE}\nlast,,\n")] == [4, 5, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,prompt\na,waves, then bows", 'row 2: "then bows" is in no column'),
        ('name,prompt\na,b\nc,"waves\nd,e', "row 3: unexpected end"),
        ("name,seed,seed\na,1,2", 'two columns named "seed"'),
        ("a,b\n1,2", "no row has a column name"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\xb5\x55", "CSV UTF-8"),
    ],
)
def test_malformed_table_is_rejected(read_rows, content, message):
    with pytest.raises(ValueError, match=message):
        read_rows(content)


TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r`"), min_size=1)


@given(st.lists(TEXTS.filter(str.strip), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_round_trips(read_rows, prompts, delimiter):
    records = [["name", "prompt"], *(["a", prompt] for prompt in prompts)]
    rows = read_rows(format_csv(records, delimiter).encode("utf-8-sig"))
    assert [row.cells["prompt"] for row in rows] == [prompt.strip() for prompt in prompts]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([b"name", b",", b";", b'"', b"\n"]) | st.binary(max_size=3)))
def test_appended_bytes_keep_earlier_rows_or_name_a_cause(read_rows, fragments):
    suffix = b"".join(fragments)
    try:
        rows, message = read_rows(TABLE.encode() + suffix), ""
    except ValueError as error:
        rows, message = [], str(error)
    if not message:
        assert [row.cells for row in rows[:2]] == EXPECTED_CELLS
    elif "cannot be decoded" in message:
        assert suffix.decode(errors="ignore").encode() != suffix
    else:
        assert b'"' in suffix or suffix.count(b",") >= 3
        assert ", row " in message


@pytest.mark.parametrize(
    ("widget", "cell", "expected"),
    [
        (SEED, "18446744073709551615", 2**64 - 1),
        (SEED, "'168866841893410", 168866841893410),
        (SEED, '="42"', 42),
        (SEED, "42.0", 42),
        (SEED, "1,234", 1234),
        (SEED, "1.234.567", 1234567),
        (SEED, "1\u202f234", 1234),
        (SECONDS, "2,5", 2.5),
        (SECONDS, "1.200,5", 1200.5),
        (SECONDS, "45 s", 45),
        (SECONDS, "1.5min", 90),
        (SECONDS, "1:30", 90),
        (SECONDS, "00:01:30", 90),
        (CFG, "1.125", 1.125),
        (CFG, "5E-01", 0.5),
        (LORA, "wan/hero.safetensors", "wan\\Hero.safetensors"),
        (SWITCH, "FALSE", False),
        (SHOTS, "0s: walks\n5s: waves [ref 2]", "0s: walks\n5s: waves [ref 2]"),
    ],
)
def test_cell_values(widget, cell, expected):
    assert read_cell(cell, widget) == expected


@pytest.mark.parametrize(
    ("widget", "cell", "message"),
    [
        (SEED, "1.68867E+14", "lost digits"),
        (SEED, "1.5", "whole number"),
        (SECONDS, "1,200", "1.2 or 1200"),
        (SECONDS, "00:10:00", "10 or 600"),
        (SECONDS, "2 hours", "not a number"),
        (SECONDS, "4000", "from 0.01 to 3600"),
        (CFG, "NaN", "not a number"),
        (LORA, "hero.safetensors", "Did you mean"),
        (SWITCH, "maybe", "Choose from"),
        (SHOTS, "0s: walks\n9s: sits\n5s: waves", "line 3"),
    ],
)
def test_invalid_or_ambiguous_cell_is_rejected(widget, cell, message):
    with pytest.raises(ValueError, match=message):
        read_cell(cell, widget)


@given(st.integers(0, 2**64 - 1), st.sampled_from(["", " ", "\xa0", "'"]))
def test_any_seed_round_trips_with_digit_grouping(seed, separator):
    assert read_cell(f"{seed:,}".replace(",", separator), SEED) == seed


@given(st.integers(1, 359_999), st.sampled_from(".,"), st.sampled_from(["", "s", " Seconds"]))
def test_any_duration_round_trips(hundredths, point, unit):
    clock = f"{hundredths // 6000}:{hundredths % 6000 / 100:05.2f}"
    for cell in (f"{hundredths / 100:.2f}{unit}", clock):
        assert read_cell(cell.replace(".", point), SECONDS) == hundredths / 100


@settings(max_examples=500)
@given(st.text("0159.,:' eE+-smin٣"), st.sampled_from([SEED, SECONDS, CFG]))
def test_arbitrary_cell_is_in_range_or_rejected(cell, widget):
    low, high = widget.options["min"], widget.options["max"]
    try:
        value, message = read_cell(cell, widget), ""
    except ValueError as error:
        value, message = None, str(error)
    if cell.isdecimal() and low <= int(cell) <= high:
        assert value == int(cell)
    assert message.startswith(("which ", "but ")) if message else low <= value <= high
