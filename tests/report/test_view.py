"""A run's pages: as files, and in a real browser."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

import melrl
from melrl.cli import main
from melrl.report import pages
from melrl.runs.writer import RunWriter
from tests.report.synthetic_runs import write_run
from tests.support import EPISODES, ONE_STEP

MARKUP = """</div></script><img src=x onerror="document.title='run'"><script>document.title='run'</script>"""
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


def assert_links_hold(folder):
    texts = {path.name: path.read_text() for path in folder.glob("*.html")}
    for name, text in texts.items():
        for file, anchor in re.findall(r'href="([^"#]*)#?([^"]*)"', text):
            assert file in texts and (not anchor or f'id="{anchor}"' in texts[file]), (name, file, anchor)
    return texts


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A run with markup in each text and name, an episode, a long reply, and records of its objective's own."""
    folder = write_run(tmp_path_factory.mktemp("runs") / "<b>run", "MEL", benchmarks={f"A{MARKUP}": 9}, text=MARKUP)
    writer, run = RunWriter(folder), melrl.Run(folder)
    writer.write_config(run.config | {"trainer": run.config["trainer"] | {"save_all_rollouts": True}})
    writer.write_info(run.info)
    row = {"problem_id": "p", "question": f"Q{MARKUP}", "answer": MARKUP, "source": MARKUP, "prompt": MARKUP}
    row |= {"correct": False, "status": "wrong", "reward": 0, "advantage": -1, "feedback": MARKUP, "text": MARKUP}
    chat = [{"role": role, "content": f"{role} says {MARKUP}"} for role in ("assistant", "user", "assistant")]
    long = {"text": "start " + "x" * 300 + " needle " + "y" * 900, "status": "right", "correct": True}
    other = {"problem_id": "q", "question": "Other", "source": "plain", "messages": chat, "opening": "Hello"}
    for step in range(1, 5):
        writer.append_records("rollouts", step, [row, row | long, row | other | {"dropped": True}])
        writer.append_records("notes", step, [{MARKUP: MARKUP, "nested": {"a": [MARKUP]}}])
    writer.write_metrics(4, {f"own/{MARKUP}": 1.0})
    writer.close()
    return melrl.view(folder)


def test_a_run_has_all_its_pages_and_a_notebook_shows_the_overview(finished, tmp_path, capsys):
    assert main(["view", str(finished.path), "--out", "pages"]) == 0
    texts = assert_links_hold(tmp_path / "pages")
    assert (tmp_path / "pages/index.html").as_uri() in capsys.readouterr().out
    assert {"steps.html", "rollouts-4.html", "validation-3.html", "problems.html", "lessons.html"} <= texts.keys()
    for title in ("It finished all 4 steps", "Right Rollouts", "Gradient Norm", "Time by Phase", "mel/nll"):
        assert title in texts["index.html"]
    assert texts["rollouts-4.html"].count("<article") == 18
    assert texts["lessons.html"].count("its group") == len(finished.records("experiences"))
    shown = finished._repr_html_()
    assert "It finished all 4 steps" in shown and "<style" not in shown and "<script" not in shown


def test_large_steps_are_split_and_every_link_still_holds(marked_up, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_ROWS", 2)
    texts = assert_links_hold(melrl.view(marked_up.parents[1], tmp_path).parent)
    assert {"rollouts-1-part-2.html", "lessons-part-4.html", "problems-part-5.html"} <= texts.keys()
    assert not any("<img src=x" in text or "<b>run" in text for text in texts.values())


def test_a_problem_that_was_right_only_in_between_is_lost(tmp_path):
    writer = RunWriter(write_run(tmp_path / "run", steps=2, samples=0, benchmarks={"A": 2}))
    for step in range(3):
        row = {"benchmark": "A", "problem_id": "p", "question": "Q", "correct": step == 1, "text": f"reply {step}"}
        writer.write_validation(step, [row])
    writer.close()
    text = melrl.view(writer.path).with_name("problems.html").read_text()
    assert "1 lost, 0 gained" in text and re.findall(r"reply \d", text) == ["reply 1", "reply 2"]


def test_a_second_call_replaces_only_its_own_files(tmp_path):
    run, out = write_run(tmp_path / "run", steps=2, samples=0, benchmarks={"A": 2}), tmp_path / "out"
    melrl.view(run, out)
    (out / "mine.html").write_text("mine")
    (run / "validation/step-000002.jsonl").unlink()
    with (run / "metrics.csv").open("a") as file:
        file.write("3,0.")  # as while it is being written
    melrl.view(run, out)
    assert (out / "mine.html").exists() and not (out / "validation-2.html").exists()
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(melrl.MelrlError, match="is not melrl's"):
        melrl.view(run, tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.parametrize("stored", ["format-1/run", "format-2/lora", "format-2/all-weights"])
def test_runs_of_earlier_formats_open(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("melrl.report.single_run.other_curves", lambda metrics: [])  # they only take time
    texts = assert_links_hold(melrl.view(Path(__file__).parents[1] / "runs" / stored, tmp_path).parent)
    assert "<article" in texts["rollouts-1.html"] and ("lessons.html" in texts) == ("all-weights" not in stored)


def failing(problem, text):
    raise KeyError("judge")


def test_the_overview_says_how_a_run_ended(fit, tmp_path):
    with pytest.raises(melrl.MelrlError):
        fit(**ONE_STEP, data__reward=f"{__name__}.failing")
    assert re.search("It stopped after step 0 of 1: .*KeyError", melrl.Run(tmp_path / "run")._repr_html_())
    run = fit(**ONE_STEP | {"trainer__max_steps": 9}, trainer__max_generated_tokens=1, ckpt_path="last")
    assert "It ended at step 1 of 9" in run._repr_html_()


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("There is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=BROWSER)
        yield launched
        launched.close()


@pytest.mark.slow
def test_in_a_browser_markup_stays_text_and_no_page_is_wider_than_a_phone(browser, marked_up, fit):
    episodic = melrl.view(fit(**EPISODES, trainer__max_steps=1))
    page, fetched, errors = browser.new_page(viewport={"width": 360, "height": 700}), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    for path in [*marked_up.parent.glob("*.html"), *episodic.parent.glob("*.html")]:
        page.goto(path.as_uri())
        assert page.title() != "run" and page.locator("script").count() == 1 and not page.locator("img[src=x]").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path.name
    assert not errors and all(url.startswith(("file:", "data:")) for url in fetched)
    page.goto(marked_up.with_name("rollouts-1.html").as_uri())
    assert page.locator(".model").first.text_content() == MARKUP


@pytest.mark.slow
def test_in_a_browser_the_keyboard_reaches_filters_folds_and_links(browser, marked_up):
    page = browser.new_page()

    def press_on(selector, *keys):
        for _ in range(60):
            if page.evaluate(f"document.activeElement.matches({json.dumps(selector)})"):
                break
            page.keyboard.press("Tab")
        for key in keys:
            page.keyboard.press(key)

    def follow(selector):
        with page.expect_navigation():
            press_on(selector, "Enter")

    def shown():
        return page.locator("[data-item]:not([hidden])").count()

    page.goto(marked_up.as_uri())
    follow("[href='steps.html']")
    follow("[href='rollouts-1.html']")
    assert shown() == 3 and page.locator(".model", has_text="assistant says").count() == 2
    press_on("[name=status]", "ArrowDown")
    assert shown() == 2
    press_on("[name=source]", "End")
    assert shown() == 1 and page.locator("[data-group]:not([hidden])").count() == 1
    press_on("[name=source]", "Home", "Shift+Tab", "Home")
    press_on("[name=search]", *"x NEEDLE")
    assert shown() == 1 and "needle" not in page.locator("[data-item]:not([hidden])").inner_text()
    press_on(".text summary", "Enter")
    assert "needle" in page.locator("[data-item]:not([hidden])").inner_text()

    follow("[href='problems.html']")
    press_on("[name=change]", "ArrowDown")
    assert 0 < shown() < 9
    follow("[href='lessons.html']")
    press_on("[name=leak]", "ArrowDown")
    assert shown() == 4
    follow("[href^='rollouts-1.html#']")
    assert page.locator(":target").count() == 1 and os.path.basename(page.url).startswith("rollouts-1.html#")
