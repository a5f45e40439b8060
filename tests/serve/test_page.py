"""The page, in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.server import png
from support.speech import RATE, babble, encoded

MARKUP = "<img src=x onerror=\"document.title='broken'\"><b>bold</b>"


@pytest.fixture
def page(server):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith(server.url) or problems.append(r.url))
        page.goto(server.url)
        expect(page.locator("#pool-text")).to_contain_text("free", timeout=60_000)
        yield page
        assert not problems


def send(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")


def expect_facts(page, number, pattern):
    expect(page.locator(".facts").nth(number)).to_contain_text(re.compile(pattern), timeout=60_000)
    expect(page.locator("#send")).to_have_text("Send")


def test_an_answer_shows_the_cache_at_work(page):
    for reuse in (r"\(\d\d?%\)", r"\(9\d%\)"):
        page.click("#reset")
        send(page, MARKUP)
        expect_facts(page, 0, rf"prompt tokens from the cache {reuse} · first token in")
        expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator("#pool-text")).to_contain_text(re.compile(r"0 pages in use, [1-9]"))


def test_a_models_markup_stays_text(page):
    chunk = json.dumps({"choices": [{"delta": {"content": MARKUP}}]})
    page.route(
        "**/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n")
    )
    send(page, MARKUP)
    expect(page.locator(".assistant")).to_have_text(MARKUP)
    assert page.locator("#log img, #log b").count() == 0


def test_dropped_files_find_their_models(page):
    def drop(name, kind, data):
        make = """([name, type, data]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(data)], name, { type }));
            return transfer;
        }"""
        transfer = page.evaluate_handle(make, [name, kind, list(data)])
        page.dispatch_event("#log", "drop", {"dataTransfer": transfer})

    for number, share in enumerate((0, 100)):
        drop("a.wav", "audio/wav", encoded(babble(0.5, 77), RATE))
        expect_facts(page, number, rf"\({share}%\).*real time")
    drop("a.png", "image/png", png(30, 30))
    expect(page.locator("#attached img")).to_be_visible()
    send(page, "What?")
    expect_facts(page, 2, "first token")
    expect(page.locator("#model")).to_have_value("seer")
    drop("a.txt", "text/plain", b"words")
    expect(page.locator(".error")).to_contain_text("not audio")
