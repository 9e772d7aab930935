"""Documents and glossary files."""

import re
import shutil
import subprocess

import pytest
from helpers import must_run, refusal, run

from nmt_jax import UserError
from nmt_jax.formats.documents import read_document
from nmt_jax.formats.glossaries import as_glossary

polib, openpyxl = pytest.importorskip("polib"), pytest.importorskip("openpyxl")

PO = r"""# A title.
msgid ""
msgstr ""
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

#. A note.
#: a.c:1
#, c-format
msgctxt "menu"
msgid "The dog sees %s.\n"
msgstr ""

msgid "Old"
msgstr "Alt"

#, c-format
msgid "%d dog"
msgid_plural "%d dogs"
msgstr[0] ""
msgstr[1] ""

#~ msgid "Gone"
#~ msgstr ""
"""
SRT = """1
00:00:01,000 --> 00:00:02,500
The old dog
sees a cat,

7
00:00:03,000 --> 00:00:04,000 X1:1
and it runs.

8
00:00:05,000 --> 00:00:06,000
- <i>Yes</i>
- No

"""
VTT = """WEBVTT

NOTE kept

first
00:00:01.000 --> 00:00:02.000 align:start
<v Ann>The old dog
sees a cat.
"""
HTML = """<!DOCTYPE html>
<html lang="en"><head><title>A dog</title><style>p > a {color: red}</style>
<script>if (a < b) say("<p>hi</p>")</script></head>
<body><!-- a note -->
<p class=x>The <a title='a
 b'>old
   dog</a> &amp; <code>a  b</code><br>run
<div translate="no"><div>Kept</div> too</div><pre>as  is</pre>
<ul><li>A cat<li>12</ul>
</body></html>
"""


def in_capitals(path, text, language=""):
    path.write_bytes(text.encode())
    document = read_document(path)
    capitals = r"(<code>.*?</code>|<[^>]*>|%.|&\w+;)|\w+"
    texts = [re.sub(capitals, lambda x: x[1] or x[0].upper(), text) for text in document.texts]
    return document.texts, document.translated(texts, language)


def test_a_catalogue_keeps_what_it_has_and_gets_its_languages_plural_forms(tmp_path):
    texts, result = in_capitals(tmp_path / "a.pot", PO, "pl")
    assert texts == ["The dog sees %s.\n", "%d dog", "%d dogs"]
    first, old, plural, gone = polib.pofile(result)
    assert (first.msgstr, first.msgctxt, first.comment) == ("THE DOG SEES %s.\n", "menu", "A note.")
    assert [x.fuzzy for x in (first, old, plural)] == [True, False, True] and gone.obsolete
    assert list(plural.msgstr_plural.values()) == ["%d DOG", "%d DOGS", "%d DOGS"]
    assert old.msgstr == "Alt" and "nplurals=3" in result and result.startswith("# A title.")


def test_a_subtitles_sentence_is_one_text_over_lines_and_cues(tmp_path):
    texts, result = in_capitals(tmp_path / "a.srt", SRT)
    assert texts == ["The old dog sees a cat, and it runs.", "- <i>Yes</i>", "- No"]
    assert result == SRT.upper().replace("I>", "i>")
    texts, result = in_capitals(tmp_path / "a.vtt", VTT)
    assert texts == ["<v Ann>The old dog sees a cat."]
    assert re.sub(r"\s", " ", result) == re.sub(
        r"\s", " ", VTT.replace("The old dog\nsees a cat", "THE OLD DOG\nSEES A CAT")
    )


def test_only_the_text_of_a_page_changes(tmp_path):
    expected = HTML.replace('lang="en"', 'lang="de"').replace("old\n   dog", "OLD DOG")
    for words in ("A dog", "The ", "run", "A cat"):
        expected = expected.replace(words, words.upper())
    assert in_capitals(tmp_path / "a.html", HTML, "deu_Latn")[1] == expected


@pytest.mark.parametrize(
    ("name", "text"), {"a.po": PO, "a.srt": SRT, "a.vtt": VTT, "a.HTML": HTML}.items()
)
def test_the_command_takes_a_document_as_windows_saves_it(
    name, text, trained, translator, tmp_path
):
    (path := tmp_path / name).write_text(text)
    expected = translator.translate_document(path, {"dog": "Köter"}, batch_size=1)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "terms.csv").write_text("dog,Köter", "utf-8")
    command = "decode", f"--model={trained}", f"--input={path}", "--batch_size=1"
    assert must_run(*command, f"--glossary={tmp_path}/terms.csv").out == expected
    assert "Köter" in expected and "is a document" in refusal(run(*command, "--n_best=2"))
    if name == "a.po" and shutil.which("msgfmt"):
        check = ["msgfmt", "--check-format", "--use-fuzzy", f"--output-file={tmp_path}/mo", "-"]
        subprocess.run(check, input=expected.encode(), check=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.po", b'msgid "a"\nb\n', r"Syntax error.*line 2"),
        ("a.srt", b"Hello", "no subtitle"),
        ("a.vtt", SRT.encode(), "must begin with WEBVTT"),
        ("a.html", b"a\ncaf\xe9", "line 2: byte 0xe9 is not valid UTF-8"),
    ],
)
def test_a_bad_document_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_document(tmp_path / name)


def terms_of(path, languages=("en", "de")):
    found = as_glossary(path, languages).find("English en source: a dog, a big, old cat", False, {})
    return [term.translation for term in found]


@pytest.mark.parametrize(
    "text",
    [
        'dog\tHund\nbig, old cat\t"Katze"',
        'dog, Hund\n"big, old cat", Katze\n',
        "\ufeffOur terms;\r\n\r\nEnglish ; German\r\n dog ; Hund \r\n;\r\nbig, old cat;Katze\r\n",
        "note\tDE\ten-US\n\tHund\tdog\nrare\tKatze\tbig, old cat\n",
        "sep=;\nSource;Target;\ndog;Hund;\nbig, old cat;Katze;\ndog;Hund;\n",
    ],
)
def test_a_glossary_as_people_save_it(text, tmp_path):
    (tmp_path / "terms.csv").write_bytes(text.encode())
    assert terms_of(tmp_path / "terms.csv") == ["Hund", "Katze"]


def test_a_glossary_in_excel(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Terms"], ["en", "de"], ["dog", "Hund"], ["big, old cat", 7]):
        book.active.append(row)
    book.save(tmp_path / "terms.xlsx")
    assert terms_of(tmp_path / "terms.xlsx", ("", "")) == ["Hund", "7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target", "has no terms"),
        ("dog Hund\ncat Katze", "has one column"),
        ("dog,Hund,chien\ncat,Katze,chat", "has the columns dog, Hund, chien"),
        ("dog,Hund\ncat,Katze\nbig, old,alt", "line 3 has more cells"),
        ("dog,Hund\ncat,", "line 2: a cell is empty"),
        ("dog,Hund\ndog,Köter", "line 2: dog is Köter here, and Hund above"),
        ('dog,"Hund\ncat,Katze', "not closed"),
    ],
)
def test_an_ambiguous_glossary_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "terms.csv").write_bytes(text.encode())
    with pytest.raises(UserError, match=message):
        terms_of(tmp_path / "terms.csv")
