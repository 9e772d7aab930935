"""Corpora with both languages in one file."""

import csv
import io
import json
import lzma
from xml.sax.saxutils import escape

import hypothesis
import openpyxl
import polib
import pyarrow
import pyarrow.parquet
import pytest
from helpers import PAIRS, corpus, metrics, train
from hypothesis import strategies as st

from nmt_jax import UserError
from nmt_jax.formats.columns import Sought
from nmt_jax.formats.corpora import read_corpus

AWKWARD = [
    ('He said "yes", twice; really.', "Er sagte „ja“, zweimal; wirklich."),
    ('"Stop!"', '"Halt!"'),
    ("Fish & <chips>", "鱼和薯条"),
    ("Two\nlines, here", "Zwei\r\n\r\nZeilen, hier"),
]
SAVED = [*PAIRS[:196], *AWKWARD]
READ = [tuple(" ".join(text.split()) for text in pair) for pair in SAVED]


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode()


def tmx(units, header='<header srclang="en-US"/>', prologue=""):
    def variants(unit):
        return "".join(f'<tuv xml:lang="{k}"><seg>{x}</seg></tuv>' for k, x in unit.items())

    body = "".join(f"<tu>{variants(unit)}</tu>\n" for unit in units)
    return f'{prologue}<tmx version="1.4">{header}<body>{body}</body></tmx>'


def workbook(*tables):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["A cover sheet"])
    for rows in tables:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=50)
    return file.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\r\n\r\n" for record in records).encode()


def catalogue(pairs):
    file = polib.POFile()
    file.metadata = {"Language": "de_DE"}
    file.append(polib.POEntry(msgid="Doubtful", msgstr="Zweifelhaft", flags=["fuzzy"]))
    file.append(polib.POEntry(msgid="Untranslated"))
    file.extend(polib.POEntry(msgid=x, msgstr=y, msgctxt=str(n)) for n, (x, y) in enumerate(pairs))
    return str(file).encode()


SPREADSHEET = [
    ["Our corpus"],
    [],
    ["ID", "DE-de", "Notes", "EN"],
    *([n, de, "", en] for n, (en, de) in enumerate(SAVED[:100])),
    ["", "", "", ""],
    *([n, de, "checked", en] for n, (en, de) in enumerate(SAVED[100:])),
]
NESTED = [{"id": n, "translation": {"de": de, "en": en}} for n, (en, de) in enumerate(SAVED)]
UNITS = [{"de-DE": escape(de), "fr": "oui", "EN-US": escape(en)} for en, de in SAVED]
FILES = {
    "raw.tsv": lambda: "".join(f"{x}\t{y}\n" for x, y in READ).encode(),
    "excel.txt": lambda: delimited(SPREADSHEET, dialect="excel-tab"),
    "quoted.tsv": lambda: delimited(SAVED, delimiter="\t", quoting=csv.QUOTE_ALL),
    "bare.csv.xz": lambda: lzma.compress(delimited(SAVED)),
    "titled.csv": lambda: delimited([("德语", "英文"), *(pair[::-1] for pair in SAVED)]),
    "WINDOWS.CSV": lambda: b"\xef\xbb\xbfsep=;\r\n" + delimited(SPREADSHEET, delimiter=";"),
    "book.xlsx": lambda: workbook(SPREADSHEET),
    "flat.jsonl": lambda: json_lines({"target_text": de, "source_text": en} for en, de in SAVED),
    "hub.jsonl": lambda: json_lines(NESTED),
    "flat.parquet": lambda: parquet([{"deu": de, "eng": en, "n": 1} for en, de in SAVED]),
    "hub.parquet": lambda: parquet(NESTED),
    "memory.tmx": lambda: tmx(UNITS).encode("utf-16"),
    "de.po": lambda: catalogue(SAVED),
}


def read(path, content, languages=("", ""), columns=()):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_corpus(path, Sought(languages, columns)))


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_pairs(name, tmp_path):
    assert read(tmp_path / name, FILES[name](), ("en", "de")) == READ


def test_a_table_trains_to_the_same_losses_as_its_text_files(tmp_path):
    (tmp_path / "book.xlsx").write_bytes(FILES["book.xlsx"]())
    shared = {"data.source_language": "en", "data.target_language": "de"}
    files = corpus(tmp_path, READ), {"data.train": tmp_path / "book.xlsx"}
    for name, own in zip("ab", files, strict=True):
        assert train(tmp_path / name, shared | own).status == 0
    ((text,), (table,)) = (metrics(tmp_path / name) for name in "ab")
    assert (text["loss"], text["valid_loss"]) == (table["loss"], table["valid_loss"])


CELLS = st.text('ab ",;\n', min_size=1, max_size=8).map(lambda text: f"x{text}y")


@hypothesis.given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"))
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, pairs, separator):
    content = delimited([("source", "target"), *PAIRS[:20], *pairs], delimiter=separator)
    found = read(tmp_path_factory.mktemp("table") / "table.csv", content)[20:]
    assert [[x.split() for x in row] for row in found] == [
        [x.split() for x in row] for row in pairs
    ]


def test_a_languages_name_can_be_a_pair(tmp_path):
    assert read(tmp_path / "x.csv", "dog,狗\nChinese,中文") == [("dog", "狗"), ("Chinese", "中文")]


def test_an_unbalanced_quote_in_tsv_is_text(tmp_path):
    pairs = [('"Go, he said.', '"Geh, sagte er.'), ('Now."', 'Jetzt."'), ('A 5" nail', '"Nagel')]
    assert read(tmp_path / "x.tsv", "".join(f"{x}\t{y}\n" for x, y in pairs)) == pairs


@pytest.mark.parametrize(
    ("name", "content", "sought"),
    [
        ("x.csv", "de,en\nHund,dog", {"languages": ("", "de")}),
        ("x.csv", ",English,Deutsch\n0,dog,Hund", {}),
        ("x.csv", "b,a,c\nHund,dog,x", {"columns": ("A", "b")}),
        ("x.tsv", "Hund\tdog\tCC BY", {"columns": ("2", "1")}),
        ("x.csv", "zh-Hant,en,zh-Hans\n狗,dog,Hund", {"languages": ("en", "zh-CN")}),
        ("x.jsonl", '{"a": "dog", "b": "Hund"}\n{"b": "Hund", "a": "dog"}', {}),
        ("x.tmx", tmx([{"de": "Hund", "en-US": "d<bpt>&lt;b></bpt><hi>o</hi>g<ph>?</ph>"}]), {}),
        (
            "x.tmx",
            tmx([{"en": "dog", "de-AT": "Hund"}, {"de": "Hund", "en": "dog"}]),
            {"languages": ("en", "de")},
        ),
        (
            "x.po",
            'msgid ""\nmsgstr "Language: en\\n"\n\nmsgid "Hund"\nmsgstr "dog"',
            {"languages": ("en", "de")},
        ),
    ],
)
def test_columns_are_chosen_by_language_name_or_number(name, content, sought, tmp_path):
    assert set(read(tmp_path / name, content, **sought)) == {("dog", "Hund")}


@pytest.mark.parametrize(
    ("name", "content", "languages", "message"),
    [
        ("x.csv", "en,de,fr\na,b,c", ("", ""), "has the columns en, de, fr"),
        ("x.csv", "fr,es\na,b", ("en", "de"), "fr, es, which do not tell where to find en and de"),
        ("x.csv", "en,de-DE,de-AT\na,b,c", ("en", "de"), "has the columns en, de-DE, de-AT"),
        ("x.csv", 'a,b\nc,"d\ne,f\ng,"h"', ("", ""), "line 2: a quotation mark is not closed"),
        ("x.tmx", tmx(UNITS[:2]), ("", ""), "has the columns EN-US, de-DE, fr"),
        ("x.tmx", tmx(UNITS[:2]), ("en", "ja"), "where to find en and ja"),
        ("x.tmx", tmx(UNITS[:2])[:-20], ("en", "de"), "not valid XML"),
        ("x.jsonl", '{"en": "a", "de": "b"}\n[', ("", ""), "line 2 is not a JSON object"),
        ("x.jsonl", '{"en": "a", "de": ["b"]}', ("", ""), "where there should be a text"),
        ("x.parquet", "PAR1", ("", ""), "not a Parquet file"),
        pytest.param(
            "x.xlsx", workbook(READ, READ), ("", ""), "sheets Sheet1, Sheet2", id="sheets"
        ),
        ("x.xls", "", ("", ""), "save it as .xlsx"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_refused_with_the_cause(
    name, content, languages, message, tmp_path
):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content, languages)


def test_xml_never_loads_an_outside_entity(tmp_path):
    (tmp_path / "secret").write_text("secret")
    prologue = f'<!DOCTYPE tmx [<!ENTITY x SYSTEM "{(tmp_path / "secret").as_uri()}">]>'
    with pytest.raises(UserError, match="Entity 'x' not defined"):
        read(tmp_path / "x.tmx", tmx([{"en": "&x;", "de": "b"}], prologue=prologue))
    named = '<!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    assert read(tmp_path / "x.tmx", tmx([{"en": "a", "de": "b"}], prologue=named)) == [("a", "b")]
