"""`nmt-jax serve`, over loopback."""

import json
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import deep_translator
import httpx
import hypothesis
import jax
import numpy as np
import pytest
from helpers import finish, must_run, refusal, run, start
from hypothesis import strategies as st
from libretranslatepy import LibreTranslateAPI
from serving import OPTIONS, client_of, service_for

from nmt_jax import UserError
from nmt_jax.decoding.searcher import Searcher
from nmt_jax.decoding.shapes import Limits, Menu
from nmt_jax.server import limits
from nmt_jax.server.guards import Guard
from nmt_jax.server.models import _public

pytestmark = pytest.mark.xdist_group("server")
EN_DE = {"source": "en", "target": "de"}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]


def translate(client, q, **fields):
    return client.post("/translate", json=EN_DE | {"q": q} | fields)


def count(client, series):
    found = re.search(rf"^{re.escape(series)} (.*)", client.get("/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0


@pytest.fixture(scope="module")
def decoded(trained, sources):
    result = must_run("decode", f"--model={trained}", *FLAGS, stdin="\n".join(sources[:40]))
    return dict(zip(sources, result.out.splitlines(), strict=False))


@pytest.fixture
def gate(monkeypatch):
    """Holds searches back until it opens, and notes how many sentences each had."""
    gate, search = threading.Event(), Searcher.__call__
    gate.turns = []

    def held(searcher, queries, *arguments, **options):
        gate.turns.append(queries)
        assert gate.wait(60)
        return search(searcher, queries, *arguments, **options)

    monkeypatch.setattr(Searcher, "__call__", held)
    yield gate
    gate.set()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_real_clients_get_what_decode_writes(server, decoded, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url, (line, expected) = f"{server.base_url}/", next(iter(decoded.items()))
    client = LibreTranslateAPI(url)
    assert client.translate(line, "en", "de") == expected
    assert {"code": "en", "name": "English", "targets": ["de"]} in client.languages()
    other = deep_translator.LibreTranslator("en", "de", api_key="unused", custom_url=url)
    assert other.translate(line) == expected


def test_lists_paragraphs_forms_and_html(server, decoded):
    lines, expected = list(decoded), list(decoded.values())
    assert translate(server, lines).json() == {"translatedText": expected}
    assert translate(server, "\r\n\n".join(lines[:2])).json()["translatedText"] == "\r\n\n".join(
        expected[:2]
    )
    assert translate(server, []).json() == {"translatedText": []}
    form = {"source": "auto", "target": "de-DE", "q": lines[:2]}
    for files in (None, {"unused": b""}):
        assert server.post("/translate", data=form, files=files).json() == {
            "translatedText": expected[:2],
            "detectedLanguage": [{"confidence": 100, "language": "en"}] * 2,
        }
    page = '<p class="x">{}</p><script>a < b</script>'
    assert translate(server, page.format(lines[0]), format="html").json()[
        "translatedText"
    ] == page.format(expected[0])


def test_our_own_fields(server, translator, decoded):
    line, asked = (
        "The dog has seen a cat.",
        {"alignment": True, "confidence": True, "warnings": True},
    )
    answer = translate(server, f"🐕\n{line}", alternatives=9, **asked).json()
    (found,) = translator.hypotheses([line], n_best=3, alignment=True, **OPTIONS)
    assert [answer["translatedText"], *answer["alternatives"]] == [f"🐕\n{x.text}" for x in found]
    assert answer["alignment"] == (np.array(found[0].alignment) + 2).tolist()
    assert answer["confidence"] == pytest.approx(found[0].confidence, abs=1e-4)
    assert "Wauwau" in translate(server, line, glossary={"dog": "Wauwau"}).json()["translatedText"]
    answer = translate(server, f"{line} The dog has seen 4711 cats.", warnings=True).json()
    (flag,) = (x for x in answer["warnings"] if x["kind"] == "number")
    assert flag["target"] == [len(found[0].text) + 1, len(answer["translatedText"])]


def test_a_file_is_translated_and_fetched(server, decoded):
    (line, expected), cue = next(iter(decoded.items())), "1\n00:00:01,000 --> 00:00:02,000\n{}\n\n"
    saved = b"\xef\xbb\xbf" + cue.format(line).replace("\n", "\r\n").encode()
    answer = server.post("/translate_file", data=EN_DE, files={"file": ("../电影.SRT", saved)})
    fetched = server.get(answer.json()["translatedFileUrl"])
    assert fetched.content.decode() == cue.format(expected)
    assert (
        fetched.headers["content-disposition"]
        == "attachment; filename*=utf-8''%E7%94%B5%E5%BD%B1.de.srt"
    )
    assert server.get("/download_file/guess").status_code == 404
    for file, cause in (
        (("a.pdf", b"x"), "must end in"),
        (("a.txt", b"\xff"), "not valid UTF-8"),
        (("a.po", b"x"), "line 1"),
    ):
        assert (
            cause
            in server.post("/translate_file", data=EN_DE, files={"file": file}).json()["error"]
        )


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"q": None}, 400, "Invalid request: q"),
        ({"q": "\ud800"}, 400, "Invalid request"),
        ({"target": "ja"}, 400, "en to ja is not supported"),
        ({"source": "auto", "target": "en"}, 400, "de to en, fr to en"),
        ({"format": "pdf"}, 400, "format"),
        ({"glossary": "terms.csv"}, 400, "glossary"),
        ({"glossary": {"": "x"}}, 400, "term"),
        ({"q": ["a"] * 1001}, 413, "at most 1,000"),
        ({"q": "a" * 20_001}, 413, "at most 20,000"),
    ],
)
def test_a_bad_request_is_refused_in_libretranslates_shape(server, fields, status, message):
    answer = server.post("/translate", content=json.dumps(EN_DE | {"q": "A dog."} | fields))
    assert (answer.status_code, list(answer.json())) == (status, ["error"])
    assert message in answer.json()["error"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.base_url.port)) as connection:
        connection.sendall(
            b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000001\r\n\r\n"
        )
        assert b" 413 " in connection.recv(100)


ODD = st.lists(
    st.sampled_from([*"a.<>&%{}\n\r\0\u200b狗🐕1", "The dog ", "<b>", "</b>", ">>de<< "]),
    max_size=60,
).map("".join)


def test_no_request_compiles_or_fails(server):
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        note := lambda event, *_, **__: compiled.extend([event] * ("compile" in event))
    )

    @hypothesis.given(st.lists(ODD, max_size=6), st.booleans(), st.booleans(), st.integers(0, 5))
    @hypothesis.settings(max_examples=25)
    def check(texts, is_html, has_terms, alternatives):
        fields = {"format": "html"} if is_html else {"alignment": True}
        fields |= {"glossary": {"dog": "Wauwau"} if has_terms else {}, "alternatives": alternatives}
        answer = translate(server, texts, warnings=True, **fields)
        assert len(answer.json()["translatedText"]) == len(texts)

    check()
    jax.monitoring.unregister_event_duration_listener(note)
    assert not compiled


@hypothesis.given(st.lists(st.integers(1, 256), min_size=1, max_size=80), st.booleans())
def test_the_menu_has_one_place_for_each_sentence(lengths, can_pack):
    menu, lengths = Menu(256, Limits(lambda _: 100, 4, can_pack)), np.array(lengths)
    shared, rest = menu.share(lengths)
    shapes = [*shared.items(), *menu.with_room(rest, lengths, False).items()]
    assert sorted(np.concatenate([own for _, own in shapes])) == list(range(len(lengths)))
    assert all(lengths[own].max() <= shape.width for shape, own in shapes)


def test_requests_share_turns_and_a_full_queue_refuses(server, decoded, gate, monkeypatch):
    monkeypatch.setattr(limits, "MOST_REQUESTS", 20)
    lines = list(decoded)[:20]
    with ThreadPoolExecutor(20) as pool:
        answers = pool.map(lambda line: translate(server, line).json()["translatedText"], lines)
        wait_for(lambda: count(server, "nmt_jax_accepted_requests") == 20)
        assert translate(server, "One more.").status_code == 429
        gate.set()
        assert list(answers) == [decoded[line] for line in lines]
    assert len(gate.turns) < 10


def test_a_short_request_passes_a_document_and_one_that_is_left_stops(server, sources, gate):
    left = 'nmt_jax_requests_total{path="/translate",status="499"}'
    before, body = count(server, left), json.dumps(EN_DE | {"q": sources[:1] * 1000}).encode()
    head = b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", server.base_url.port)) as connection:
        connection.sendall(head + body)
        wait_for(lambda: gate.turns)
        gate.set()
        assert translate(server, "A cat.").status_code == 200
        assert count(server, "nmt_jax_accepted_requests") == 1
    wait_for(lambda: count(server, left) == before + 1)
    assert sum(map(len, gate.turns)) < 1000


def test_a_failure_stays_with_its_request_and_shows_nothing(
    server, decoded, gate, monkeypatch, caplog
):
    search = Searcher.__call__

    def failing(searcher, queries, *arguments, **options):
        found = search(searcher, queries, *arguments, **options)
        if any(len(query.source) == 2 for query in queries):
            raise RuntimeError("/secret/path " + "and text".upper())
        return found

    monkeypatch.setattr(Searcher, "__call__", failing)
    monkeypatch.setattr("nmt_jax.server.app.log.handlers", [caplog.handler])
    with ThreadPoolExecutor(9) as pool:
        pending = [pool.submit(translate, server, line) for line in [*list(decoded)[:8], "The"]]
        wait_for(lambda: count(server, "nmt_jax_accepted_requests") == 9)
        gate.set()
    assert [x.result().status_code for x in pending] == [200] * 8 + [500]
    assert "secret" not in pending[-1].result().text
    assert "RuntimeError" in caplog.text and "AND TEXT" not in caplog.text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "other.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "[::1]:5000", "Origin": "http://[::1]:5000"}, 200),
    ],
)
def test_pages_from_other_sites_cannot_call(server, headers, status):
    answer = server.post("/translate", data=EN_DE | {"q": "1"}, headers=headers)
    assert answer.status_code == status and "access-control-allow-origin" not in answer.headers


def test_keys_and_readiness(translator, monkeypatch):
    service = service_for(translator, keys=["钥匙", "second"])
    with client_of(service) as client:
        assert client.get("/health").status_code == translate(client, "1").status_code == 503
        monkeypatch.setattr(translator, "fix_shapes", lambda _: None)
        service.get_ready()
        assert client.get("/health").json() == {"status": "ok"}
        statuses = [translate(client, "1", api_key=x).status_code for x in (None, "x", "钥匙")]
        assert statuses == [403, 403, 200] and client.get("/metrics").status_code == 403
        assert client.get("/metrics", headers={"Authorization": "Bearer second"}).status_code == 200


def test_another_address_needs_a_key_or_the_flag(tmp_path):
    for host in ("0.0.0.0", "", "::", "192.0.2.1", "localhost.example"):
        with pytest.raises(UserError, match="--no_api_key"):
            Guard.for_address(host, None, False)
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf one \r\n\r\ntwo")
    assert Guard.for_address("0.0.0.0", str(keys), False).keys == ["one", "two"]
    assert Guard.for_address("0.0.0.0", None, True).takes_any_host
    keys.write_text("\n")
    with pytest.raises(UserError, match="has no key"):
        Guard.for_address("127.0.0.1", str(keys), False)


def test_openapi_describes_the_paths(server):
    description = server.get("/openapi.json")
    assert {"/translate", "/translate_file", "/languages", "/health"} <= description.json()[
        "paths"
    ].keys()
    references = set(re.findall(r"#/components/schemas/(\w+)", description.text))
    assert references and references <= description.json()["components"]["schemas"].keys()


def test_a_models_own_codes_become_plain_ones():
    own = ["deu_Latn", "zho_Hans", "zho_Hant", "en_XX", "srp_Latn"]
    assert list(_public(own)) == ["de", "zh-Hans", "zh-Hant", "en", "sr-Latn"]


def test_the_command_needs_languages_and_finishes_what_it_accepted(trained, server, decoded):
    assert "--source_language=CODE" in refusal(run("serve", f"--model={trained}", "--port=0"))
    languages = "--source_language=en", "--target_language=de"
    process = start("serve", f"--model={trained}", *languages, "--port=0", *FLAGS)
    ready = next(line for line in process.stderr if line.startswith(b"Ready"))
    with (
        httpx.Client(base_url=ready.split()[-1].decode(), trust_env=False, timeout=120) as client,
        ThreadPoolExecutor() as pool,
    ):
        pending = pool.submit(translate, client, list(decoded) * 8)
        wait_for(lambda: count(client, "nmt_jax_accepted_requests") == 1)
        process.send_signal(signal.SIGTERM)
        assert pending.result().json()["translatedText"] == list(decoded.values()) * 8
    assert finish(process) == (0, "", "")
