"""The page in a real Chromium, served by the real command."""

import shutil
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import ROOT
from tests.paceline.view.runs import HOSTILE, write_steps
from tests.support.project import Process
from trainer_svc.metrics.jsonl import truncate_records

pytestmark = pytest.mark.slow

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH: `.ci/need chromium` installs it"
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def view(browser, tmp_path):
    """Opens a page on some runs. Any error of a script, dialog or request elsewhere fails."""
    started, problems = [], []

    def open_page(*roots, key="", fragment=""):
        command = [sys.executable, "-m", "paceline", "view", *map(str, roots), "--port", "0"]
        env = {"PACELINE_API_KEY": key}
        started.append(server := Process(command, tmp_path / "log", tmp_path, env, cold=True))
        server.wait_for(" at http")
        url = server.output.split()[-1]
        page = browser.new_page(http_credentials={"username": "me", "password": key})
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: "Policy" in message.text and problems.append(message))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request))
        page.goto(f"{url}/#{fragment}")
        return page, server

    yield open_page
    for context in browser.contexts:
        context.close()
    for server in started:
        server.kill()
        server.wait()
    assert not problems


def test_a_reader_browses_searches_and_follows_a_prompt_by_keyboard(view, tmp_path):
    page, _ = view(write_steps(tmp_path / "run", range(1, 21)).root, key="secret")
    count, title = page.locator("#count"), page.locator("#group h2")
    expect(count).to_contain_text("50 of 80 groups")
    expect(title).to_have_text("Step 20 · prompt 0")
    for key in "jjk":
        page.keyboard.press(key)
    expect(title).to_have_text("Step 20 · prompt 1")
    expect(page.locator(".rollout summary").first).to_contain_text("reward 1advantage +0.5")
    expect(page.locator("#group .answer")).to_contain_text("7001")
    page.keyboard.press("n")
    expect(count).to_contain_text("80 of 80 groups")

    page.keyboard.press("/")
    page.keyboard.type("try 7.2.")
    page.keyboard.press("Enter")
    expect(page.locator("#group mark:visible")).to_have_text(["Try 7.2."] * 4)
    page.keyboard.press("f")
    expect(page.locator("#trend h2")).to_have_text("Prompt 2 through training")
    expect(count).to_contain_text("20 of 20 groups")
    page.keyboard.press("j")
    expect(title).to_have_text("Step 8 · prompt 2")
    page.reload()
    expect(title).to_have_text("Step 8 · prompt 2")
    page.go_back()
    expect(page.get_by_label("Search", exact=True)).to_have_value("try 7.2.")
    expect(count).to_contain_text("1 of 1 group")

    page.keyboard.press("x")
    page.get_by_label("Environment").select_option("sums")
    page.get_by_label("Last step").fill("10")
    page.get_by_label("Lowest mean reward").fill("1")
    expect(count).to_contain_text("6 of 6 groups")


def test_an_episode_is_read_by_turns_as_text_while_the_run_goes_on_and_resumes(view, tmp_path):
    folder = write_steps(tmp_path / "<img src=x>", [1, 2])
    page, server = view(folder.root, fragment="environment=tools&search=%3Cscript%3E")
    episode = page.locator(".rollout").first
    expect(episode.locator("h4")).to_have_text(["assistant", "tool", "assistant", HOSTILE])
    texts = ['{"city": "Oslo"}', "Snow on day 2.", HOSTILE, HOSTILE]
    expect(episode.locator("pre:visible")).to_have_text(texts)
    expect(page.locator("body img, body script")).to_have_count(0)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.createElement('p').innerHTML = '<b>'")

    episode.locator("pre").first.click()
    write_steps(folder.root, [3])
    expect(page.locator("#groups a")).to_have_count(3)
    expect(page.locator("#group h2")).to_have_text("Step 2 · prompt 0")
    truncate_records(folder, 1)
    expect(page.locator("#groups a")).to_have_count(1)
    expect(page.locator("#group")).to_contain_text("a resume may have replaced it")
    server.terminate()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_runs_of_both_formats_are_compared_in_light_and_dark(view, tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_1/run", tmp_path / "old")
    page, _ = view(write_steps(tmp_path / "new", range(1, 11)).root, tmp_path / "old")
    page.get_by_label("Run", exact=True).select_option("old")
    expect(page.locator("#group h2")).to_contain_text("Step 2")
    page.get_by_role("link", name="Curves").click()
    reward = page.locator("#charts figure").first
    expect(reward.locator("polyline")).to_have_count(2)
    expect(page.locator("#charts h2", has_text="script")).to_have_text(f"rewards/{HOSTILE}")
    page.get_by_role("switch", name="old").click()
    page.get_by_label("Metrics").fill("mean")
    expect(page.locator("#charts polyline")).to_have_count(1)
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")

    reward.locator(".plot").hover()
    expect(reward.locator("figcaption")).to_contain_text("step 50.05")
    reward.locator(".plot").click()
    expect(page.locator("#group h2")).to_have_text("Step 5 · prompt 0")
