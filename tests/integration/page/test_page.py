"""The page, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from support import jobs

from .training import RATE_STEP, SCALE_STEP, STEPS, train

HOSTILE = "</script><img src=x onerror=alert(1)><!--\u202e\x1b&amp;"


@pytest.fixture
def page(visit, write, runs):
    return visit(write("--html", "diff", runs.good, runs.bad))


def chart(page, label):
    found = page.get_by_role("application", name=label)
    expect(found.locator(".cursor")).to_be_attached()
    return found


def tip_after(figure, *keys):
    """The tooltip's title and its values by name."""
    for key in keys:
        figure.press(key)
    title, *rest = figure.locator(".tip").inner_text().splitlines()
    return {"title": title, **dict(zip(rest[::2], rest[1::2], strict=True))}


def sections(page):
    return page.locator("nav a").all_inner_texts()


def test_the_top_has_the_verdict_and_each_origin(page, runs):
    findings = jobs.report("diff", runs.good, runs.bad)["findings"]
    assert [finding["step"] for finding in findings] == [RATE_STEP, SCALE_STEP]
    expect(page.locator("h1")).to_contain_text(f"diverged The runs first differ at step {RATE_STEP}")
    expect(page.locator(".origins button")).to_contain_text([finding["summary"] for finding in findings])


def test_the_curves_hold_the_losses_that_the_jobs_saw(page, runs):
    losses, errors = chart(page, "Loss by step"), chart(page, "Relative error by step")
    expect(losses.locator(".flag")).to_contain_text(["origin 1", f"loss differs at {RATE_STEP + 1}"])
    for step in range(STEPS):
        key = "ArrowRight" if step else "Home"
        a, b = (run[step] for run in runs.losses)
        tip = tip_after(losses, key)
        assert tip["title"] == f"Step {step}"
        assert [float(tip["Run A"]), float(tip["Run B"])] == pytest.approx([a, b], rel=1e-4)
        assert (tip["Run A"] == tip["Run B"]) == (a == b)
        tip = tip_after(errors, key)
        assert (tip["parameters"] == "equal") == (step < RATE_STEP)
        if step >= SCALE_STEP:
            assert float(tip["loss"]) == pytest.approx(abs(a - b) / a, rel=0.06)


def test_choosing_an_origin_shows_its_source_stack_chain_and_ops(page):
    page.locator(".origins button").nth(1).click()
    expect(page.locator("#origin .marked")).to_contain_text(["inputs = torch.randn(4, 8) * scale"] * 2)
    expect(page.locator("#origin .source").first).to_contain_text("loss = model(inputs)")
    expect(page.locator(".chain li").last).to_contain_text("loss")
    expect(page.locator("#ops tr.selected")).to_contain_text("origin 2")
    page.locator(".stack").first.get_by_role("button", name="conftest.py").click()
    expect(page.locator("#origin .marked").first).to_contain_text("losses.append(train(faults))")
    page.keyboard.press("p")
    expect(page.locator("#origin .marked").first).to_contain_text("optimizer.step()")


def test_ops_are_searched_by_module_and_by_op(page):
    rows = page.locator("#ops tbody tr")
    page.keyboard.press("/")
    page.keyboard.type("TANH")
    expect(rows).to_contain_text(["aten::tanh", "aten::tanh_backward"])
    expect(rows).to_have_count(2)
    page.locator("#search").fill("mlp.2 forward")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("aten::addmm")
    page.locator("#search").fill("no such op")
    expect(page.locator(".pager")).to_contain_text("No op matches")
    page.locator("#search").fill("")
    page.get_by_label("Only differences").check()
    expect(rows.first).to_contain_text("origin 1")
    expect(rows.filter(has_text="equal")).to_have_count(0)


def test_rounding_and_a_jump_look_different_and_a_click_opens_a_step(page):
    tip_after(chart(page, "Loss by step"), "ArrowRight", "Enter")
    expect(page.locator("#ops option:checked")).to_contain_text(f"Step {RATE_STEP + 1}")
    page.get_by_label("Step", exact=True).select_option(label=f"Step {SCALE_STEP}, rank 0 · origin 2")
    figure = chart(page, "along the ops")
    assert float(tip_after(figure, "Shift")["error"]) == pytest.approx(2, rel=0.5)
    assert tip_after(figure, "ArrowLeft")["error"] == "equal"
    equal, far = (figure.locator(f".dots.{style}").bounding_box() for style in ("same", "far"))
    assert far["y"] + 100 < equal["y"]
    figure.click(position={"x": figure.bounding_box()["width"] - 20, "y": 100})
    expect(page.locator("#ops tr.selected")).to_contain_text("optimizer")


def test_themes_follow_the_system_and_the_button(visit, write, runs):
    path = write("--html", "diff", runs.good, runs.bad)
    colours = []
    for scheme in ("light", "dark"):
        page = visit(path, color_scheme=scheme)
        colours.append(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
    assert colours[0] != colours[1]
    page.get_by_role("button", name="Theme").press("Enter")
    expect(page.locator("body")).to_have_css("background-color", colours[0])


def test_a_narrow_window_does_not_scroll_sideways(visit, write, runs):
    page = visit(write("--html", "diff", runs.good, runs.bad), viewport={"width": 360, "height": 700})
    chart(page, "along the ops")
    assert page.locator("html").evaluate("root => root.scrollWidth") <= 360


def test_without_scripts_it_shows_the_text_report(visit, write, runs):
    page = visit(write("--html", "diff", runs.good, runs.bad), java_script_enabled=False)
    assert page.locator("pre").text_content() == jobs.run("firstdiff", "diff", runs.good, runs.bad).stdout


def test_names_and_source_stay_text_and_secrets_stay_out(visit, write, recorded):
    path = write("--html", "diff", recorded(train, name=HOSTILE), recorded(train, ["scale"], name=HOSTILE))
    assert "-".join(["not", "for", "the", "ticket"]) not in path.read_text()
    page = visit(path)
    expect(page.locator("#ops tbody")).to_contain_text(r"</script><img src=x onerror=alert(1)><!--\u{202e}\u{1b}&amp;")
    expect(page.locator("#origin .marked").first).to_contain_text("# </script><img src=x onerror=alert(1)>")
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(3)


def test_the_policy_stops_a_script_that_is_not_ours(browser, write, runs):
    path = write("--html", "diff", runs.good, runs.good)
    path.write_text(path.read_text() + "<script>document.documentElement.id = 'ran'</script>")
    with browser.new_page() as page:
        page.goto(path.as_uri())
        expect(page.locator("h1")).to_contain_text("identical")
        expect(page.locator("#ran")).to_have_count(0)


def test_a_loss_that_becomes_nan(visit, write, runs, recorded):
    page = visit(write("--html", "diff", runs.good, recorded(train, ["nan"])))
    assert tip_after(chart(page, "Loss by step"), "End")["Run B"] == "NaN"
    assert tip_after(chart(page, "Relative error by step"), "End")["parameters"] == "differs, size unknown"


def test_a_run_that_resumes_is_drawn_at_the_steps_of_the_other(visit, write, runs):
    page = visit(write("--html", "diff", runs.good, runs.good, "--offset", "2"))
    tip = tip_after(chart(page, "Loss by step"), "Home")
    assert tip["Run B"] == "none"
    assert tip_after(chart(page, "Loss by step"), "ArrowRight", "ArrowRight")["Run B"] == tip["Run A"]


def test_a_run_that_recorded_nothing(visit, write, runs, recorded):
    page = visit(write("--html", "diff", runs.good, recorded(lambda: None)))
    expect(page.locator("h1")).to_contain_text("inconclusive")
    expect(page.locator(".notice").first).to_contain_text("Run B recorded nothing")


def test_races(visit, write, two_ranks):
    page = visit(write("--html", "races", two_ranks))
    expect(page.locator("#origin .marked")).to_contain_text(["statistics.zero_()", "async_op=True", "work.wait()"])
    expect(page.locator("#ops tr.selected")).to_contain_text("in a race")
    ranks = chart(page, "Ranks against steps")
    assert tip_after(ranks, "ArrowDown") == {"title": "Step 2, rank 1", "racing accesses": "1"}
    assert tip_after(ranks, "ArrowLeft") == {"title": "Step 1, rank 1", "racing accesses": "0"}


def test_replicas(visit, write, two_ranks):
    page = visit(write("--html", "replicas", two_ranks))
    expect(page.locator("#origin .pane-title")).to_contain_text(["Rank 0", "Rank 1"])
    rows = page.locator("#parameters tbody tr")
    expect(rows).to_contain_text([re.compile(r"^bias0\.\d+step 0"), re.compile("^weightequal")])
    page.get_by_label("Search parameters").fill("wei")
    expect(rows).to_have_count(1)
    assert float(tip_after(chart(page, "Drift by step"), "End")["bias"]) > 1e-3
    assert tip_after(chart(page, "Ranks against steps"), "End")["parameters adrift"] == "1"
    expect(page.locator("#ops option:checked")).to_have_text("Step 0, rank 0 and 1 · origin 1")
    expect(page.locator("#ops tr.selected")).to_contain_text("aten::add_")


def test_explain_has_the_quoted_source_and_no_charts(visit, write, runs, tmp_path):
    jobs.run("firstdiff", "diff", runs.good, runs.bad, "--evidence", tmp_path / "packet.txt")
    page = visit(write("--html", "explain", tmp_path / "packet.txt"))
    assert "Evidence" in sections(page)
    expect(page.locator(".chart")).to_have_count(0)
    expect(page.locator("#origin .marked").first).to_contain_text("optimizer.step()")
    expect(page.locator("#origin .source").first).to_contain_text("loss.backward()")


def test_a_million_ops_on_64_ranks(visit, write, large_runs):
    path = write("--html", "diff", *large_runs(ranks=64, steps=8, ops=2000))
    assert path.stat().st_size < 5_000_000
    page = visit(path)
    expect(page.locator(".scope")).to_contain_text("1,024,064 ops · 8 steps · 64 ranks")
    ranks = chart(page, "Ranks against steps")
    assert tip_after(ranks, "Shift")["title"] == "Step 4, rank 63 · origin 1"
    assert tip_after(ranks, "ArrowUp")["parameters"] == "equal"
    assert float(tip_after(ranks, "ArrowRight")["parameters"]) > 1e-4
    assert page.locator("*").count() < 2000


def test_a_long_step_keeps_its_origin_and_its_outline(visit, write, large_runs):
    page = visit(write("--html", "diff", *large_runs(ranks=1, steps=2, ops=30000)))
    expect(page.locator("#ops")).to_contain_text("Of its 30,001 ops")
    expect(page.locator("#ops tr.selected")).to_contain_text("15,001")
    figure = chart(page, "along the ops")
    assert tip_after(figure, "ArrowLeft")["title"] == "15,000 aten::mul_"
    assert tip_after(figure, "End")["title"].startswith(("29,9", "30,0"))


def test_a_long_run_is_sampled_around_its_origin(visit, write, large_runs):
    page = visit(write("--html", "diff", *large_runs(ranks=1, steps=2000, ops=4)))
    expect(page.locator("#steps")).to_contain_text("of 2,000 steps are shown")
    losses = chart(page, "Loss by step")
    assert [tip_after(losses, key)["title"] for key in ("ArrowLeft", "End")] == ["Step 999", "Step 1999"]
