"""The page, in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.server import png, thread_server
from support.speech import RATE, babble, encoded

MARKUP = "<img src=x onerror=\"document.title='broken'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(server, browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request", lambda r: r.url.startswith("http://127.0.0.1:") or problems.append(r.url)
        )
        page.goto(server.url)
        expect(page.locator("#pool-text")).to_contain_text("free")
        page.fill("#limit", "20")
        yield page
        assert not problems


def script(page, *replies):
    """Answers each chat with the next delta and finish reason. Returns the bodies, as they come."""
    bodies = []

    def answer(route):
        delta, reason = replies[len(bodies)]
        bodies.append(route.request.post_data_json)
        chunk = json.dumps({"choices": [{"delta": delta, "finish_reason": reason}]})
        route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n")

    page.route("**/completions", answer)
    return bodies


def drop(page, name, kind, data):
    make = """([name, type, data]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(data)], name, { type }));
        return transfer;
    }"""
    transfer = page.evaluate_handle(make, [name, kind, list(data)])
    page.dispatch_event("#log", "drop", {"dataTransfer": transfer})


def await_reply(page, count=1):
    expect(page.locator(".assistant .actions")).to_have_count(count)
    expect(page.locator("#send")).to_have_text("Send")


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
        expect(page.locator(".user > .text")).to_have_text(MARKUP)
    expect(page.locator("#pool-text")).to_contain_text(re.compile(r"0 pages in use, [1-9]"))


def test_a_miss_is_explained(page):
    for end in "ab":
        page.click("#reset")
        send(page, f"Of all the prompts here, only this one ends in {end}, and goes on")
        expect_facts(page, 0, "first token")
    expect(page.locator(".miss")).to_contain_text("differs from what is cached at token 54")


def test_markdown_is_rendered_and_markup_stays_text(page):
    text = f"{MARKUP}\n\n```py\nprint('<b>')\n```\n\n|a|b|\n|-|-|\n|1|2|\n\n"
    text += "![x](https://example.com/a.png) [y](javascript:alert(1))"
    script(page, ({"content": text, "reasoning_content": "Hm."}, "stop"))
    send(page, MARKUP)
    await_reply(page)
    expect(page.locator(".markdown > p").first).to_have_text(MARKUP)
    assert page.locator("#log :is(img, b, [href^=javascript])").count() == 0
    for name, copied in ("code", "print('<b>')"), ("table", "a\tb\n1\t2"), ("text", text):
        page.get_by_label(f"Copy the {name}").press("Enter")
        expect(page.get_by_label(f"Copy the {name}")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == copied
    expect(page.locator(".assistant .thought")).to_be_hidden()
    page.locator(".assistant summary").press("Enter")
    expect(page.get_by_text("Hm.")).to_be_visible()


def test_the_chat_outlasts_a_reload_until_it_is_cleared(page):
    bodies = script(page, *[({"content": "**Yes**"}, "stop")] * 2)
    send(page, "One")
    await_reply(page)
    page.fill("#text", "Two")
    page.reload()
    expect(page.locator(".assistant strong")).to_have_text("Yes")
    expect(page.locator("#pool-text")).to_contain_text("free")
    page.press("#text", "Enter")
    await_reply(page, 2)
    assert [own["content"] for own in bodies[1]["messages"]] == ["One", "**Yes**", "Two"]
    page.click("#reset")
    page.reload()
    expect(page.locator("#pool-text")).to_contain_text("free")
    assert page.locator("article").count() == 0


def test_a_reply_at_its_limit_can_be_continued(page):
    bodies = script(page, ({"content": "Once"}, "length"), ({"content": " more"}, "stop"))
    send(page, "Go")
    expect(page.locator(".ending")).to_have_text("Reached its limit")
    page.get_by_text("Continue").press("Enter")
    expect(page.locator(".assistant .markdown")).to_have_text("Once more")
    expect(page.locator(".ending")).to_have_count(0)
    assert bodies[1]["continue_final_message"]
    assert bodies[1]["messages"][-1] == {"role": "assistant", "content": "Once"}


def test_a_stopped_turn_is_sent_as_it_is_shown(page):
    page.route("**/completions", lambda route: None)
    send(page, "One")
    page.press("#text", "Escape")
    expect(page.locator(".ending")).to_have_text("Stopped")
    bodies = script(page, ({"content": "Yes"}, "stop"))
    send(page, "Two")
    await_reply(page, 2)
    assert bodies[0]["messages"] == [{"role": "user", "content": "One\n\nTwo"}]


def test_a_draft_outlasts_a_server_that_is_down(page):
    drop(page, "a.png", "image/png", png(30, 30))
    drop(page, "b.png", "image/png", png(20, 20))
    page.get_by_label("Remove picture 2").press("Enter")
    page.route("**/completions", lambda route: route.abort())
    send(page, "What?")
    expect(page.locator("#notice")).to_have_text("The server cannot be reached.")
    expect(page.locator("#text")).to_have_value("What?")
    assert (page.locator("#attached img").count(), page.locator("article").count()) == (1, 0)
    page.unroute("**/completions")
    page.press("#text", "Enter")
    expect_facts(page, 0, "first token")
    expect(page.locator("#model")).to_have_value("seer")


def test_a_recording_joins_the_chat_and_other_files_are_refused(page):
    for number, share in enumerate((0, 100)):
        drop(page, "a.wav", "audio/wav", encoded(babble(0.5, 77), RATE))
        expect_facts(page, number, rf"\({share}%\).*real time")
    drop(page, "a.txt", "text/plain", b"words")
    expect(page.locator("#notice")).to_have_text("a.txt is neither a picture nor a recording.")
    bodies = script(page, ({"content": "Yes"}, "stop"))
    send(page, "Who spoke?")
    await_reply(page)
    shown = page.locator(".user > .text").all_text_contents()
    assert shown[0].startswith("Transcript of a.wav:")
    assert bodies[0]["messages"] == [{"role": "user", "content": "\n\n".join(shown)}]


def test_the_key_and_the_list_of_models(page, tiny):
    with thread_server(tiny, api_key="sésame") as own:
        page.goto(own.url)
        expect(page.locator("#pool-text")).to_have_text("This server needs an API key.")
        page.fill("#key", "wrong")
        expect(page.locator("#pool-text")).to_have_text("The API key was refused.")
        page.fill("#key", "sésame")
        expect(page.locator("#model option")).to_have_text(["tiny"])
        other = {"id": "b", "root": "b", "tasks": ["generate"], "input_modalities": ["text"]}
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": [other]}))
        expect(page.locator("#model option")).to_have_text(["b"])


def test_a_second_tab_does_not_overwrite_the_chat(page):
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator("#pool-text")).to_contain_text("free")
    for count, tab in enumerate((page, other), 1):
        script(tab, ({"content": f"reply {count}"}, "stop"))
        send(tab, "Hi")
        await_reply(page, count)
        await_reply(other, count)
    page.reload()
    expect(page.locator(".assistant > .text")).to_have_text(["reply 1", "reply 2"])
