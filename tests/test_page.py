"""The server's page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.xdist_group("server")
LINE = "The dog has seen a cat."
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"])


@pytest.fixture
def page(browser, server):
    """It may load nothing from elsewhere, open no dialog and raise no error."""
    page, faults, url = browser.new_page(), [], str(server.base_url)
    page.on("request", lambda x: x.url.startswith((url, "data:")) or faults.append(x.url))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(url)
    expect(page.get_by_label("From")).to_have_value("en")
    yield page
    page.close()
    assert not faults


def answer(server, q, **fields):
    return server.post("/translate", json={"q": q, "source": "en", "target": "de"} | fields).json()


def enter(page, server, text, **fields):
    page.get_by_label("Text to translate").fill(text)
    expect(page.locator("#translation")).to_have_text(
        answer(server, text, **fields)["translatedText"]
    )


def test_typing_shows_the_translation_its_alternatives_and_its_flags(page, server):
    enter(page, server, text := f"{LINE} The dog has seen 4711 cats.")
    expect(page.locator("#alternatives li")).to_have_text(
        answer(server, text, alternatives=3)["alternatives"]
    )
    expect(page.locator("#flags")).to_contain_text("A number is changed or missing")
    flagged = "".join(page.locator("#translation .flagged").all_text_contents())
    assert f"{answer(server, LINE)['translatedText']} {flagged}" == page.text_content(
        "#translation"
    )


def test_a_word_shows_its_counterpart_by_pointer_and_by_keyboard(page, server):
    enter(page, server, text := f"🐕🐕\n{LINE}")
    found = answer(server, text, alignment=True)
    links = [(text[slice(*x)], found["translatedText"][slice(*y)]) for x, y in found["alignment"]]
    source, target = max(links, key=lambda link: len(link[1]))
    page.locator("#translation .word").get_by_text(target, exact=True).hover()
    assert source in page.locator("#backdrop .linked").all_text_contents()
    box = page.locator("#backdrop .word").get_by_text(source, exact=True).bounding_box()
    page.mouse.move(box["x"] + 3, box["y"] + 5)
    assert target in page.locator("#translation .linked").all_text_contents()
    page.mouse.move(0, 0)
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    first = min(found["alignment"], key=lambda link: link[1])[0]
    assert text[slice(*first)] in page.locator("#backdrop .linked").all_text_contents()


def test_glossary_terms_are_added_and_removed_by_keyboard(page, server):
    enter(page, server, LINE)
    for keys in ("\t", "\t", "dog", "\t", "Wauwau\n"):
        page.keyboard.press("Tab") if keys == "\t" else page.keyboard.type(keys)
    expect(page.locator("#translation")).to_contain_text("Wauwau")
    page.get_by_label("Remove dog").press("Enter")
    expect(page.locator("#translation")).to_have_text(answer(server, LINE)["translatedText"])


def test_text_stays_text(page, server):
    script = "<script>alert(1)</script><img src=x onerror=alert(2)>"
    page.get_by_label("Term", exact=True).fill(script)
    page.get_by_label("Its translation").fill(script)
    page.keyboard.press("Enter")
    enter(page, server, f"{script} {LINE}")
    expect(page.locator("#translation")).to_contain_text(script)
    page.set_input_files(
        "#file", {"name": f"{script[25:]}.txt", "mimeType": "text/plain", "buffer": b"1"}
    )
    expect(page.locator("#file-status a")).to_contain_text(script[25:])
    assert page.locator("main script, main img").count() == 0


def test_a_dropped_file_comes_back_translated(page, server):
    transfer = page.evaluate_handle(
        "x => { const t = new DataTransfer(); t.items.add(new File([x], 'a.html')); return t }",
        f"<p>{LINE}</p>",
    )
    page.dispatch_event("h1", "drop", {"dataTransfer": transfer})
    with page.expect_download() as download:
        page.get_by_role("link").click()
    assert download.value.suggested_filename == "a.de.html"
    assert download.value.path().read_text() == f"<p>{answer(server, LINE)['translatedText']}</p>"


def test_languages_scripts_and_a_phones_width(page, server):
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_label("Swap the languages").click()
    expect(page.locator("#target")).to_have_value("en")
    page.get_by_label("From").select_option(label="Chinese")
    expect(page.get_by_label("Swap the languages")).to_be_disabled()
    page.get_by_label("Text to translate").fill("مرحبا " + "狗" * 99)
    expect(page.locator("#text:lang(zh):dir(rtl)")).to_be_visible()
    expect(page.locator("#translation:lang(ar)")).not_to_be_empty()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
