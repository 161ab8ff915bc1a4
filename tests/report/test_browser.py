"""The pages in headless Chromium. Any console error or warning, dialog or request fails the test that caused it."""

import pytest
from playwright.sync_api import expect, sync_playwright

from optap.cli.main import optap as commands
from report.made_up import HOSTILE, many_ops, training
from support import need_program, wait_until

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 120_000
ALL_DRAWN = "() => [...document.querySelectorAll('.chart')].every(box => !box.clientWidth || box.dataset.drawn)"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def browser():
    program = need_program("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS, timeout=0)
        yield browser
        browser.close()


def write(output, *arguments):
    commands.main([*map(str, arguments), "--format", "html", "-o", str(output)], standalone_mode=False)
    return output


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    return write(folder / "report.html", "report", training(folder / "<img src=x>", odd_name=HOSTILE).save())


@pytest.fixture
def visit(browser):
    page, trouble = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url[:200]))

    def visit(path, *, ever_idle=True):
        if not ever_idle:
            page.set_viewport_size({"width": 1280, "height": 1800})  # to the first chart, below the verdict
            page.add_init_script("window.requestIdleCallback = () => 1")
        page.goto(path.as_uri())
        if ever_idle:
            page.wait_for_function(ALL_DRAWN)
        return page

    yield visit
    page.close()
    assert trouble == []


def names(section):
    return section.locator("tbody tr:visible td:first-child")


def x_range(section):
    return section.locator(".chart:visible").evaluate("box => box.layout.xaxis.range")


def place_of(section, x, lane):
    """The page's pixel for a point on a chart, which is scrolled into view."""
    chart = section.locator(".chart:visible").first
    chart.evaluate("box => box.scrollIntoView({block: 'center'})")
    (left, right), (bottom, top) = chart.evaluate("box => [box.layout.xaxis.range, box.layout.yaxis.range]")
    area = chart.locator(".nsewdrag").bounding_box()
    return (
        area["x"] + area["width"] * (x - left) / (right - left),
        area["y"] + area["height"] * (lane - top) / (bottom - top),
    )


def hover_shows(page, section, x, lane, text):
    """A redraw clears a hover, so the mouse keeps moving as a hand would."""

    def shows():
        left, top = place_of(section, x, lane)
        page.mouse.move(left - 1, top)
        page.mouse.move(left, top)
        page.evaluate("new Promise(requestAnimationFrame)")
        return text in "".join(section.locator(".hovertext").all_text_contents())

    wait_until(shows, f"a hover with {text}")


def drag(page, section, start, end):
    (left, y), (right, _) = place_of(section, start, 0), place_of(section, end, 0)
    page.mouse.move(left, y)
    page.mouse.down()
    page.mouse.move(right, y, steps=3)
    page.mouse.up()


def assert_follows_a_narrow_window(page):
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("() => document.querySelector('#steps .chart').layout.width < 380")
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_tables_sort_by_value_and_are_searched_in_every_tab_before_charts_out_of_view_are_drawn(visit, hostile):
    page = visit(hostile, ever_idle=False)
    expect(page.locator("#breakdown .chart").first).to_have_attribute("data-drawn", "true")
    assert page.locator("#memory .chart[data-drawn]").count() == 0
    ops = page.locator("#ops")
    expect(names(ops).first).to_have_text("aten::mm")
    ops.get_by_role("button", name="host", exact=True).click()
    expect(names(ops)).to_have_text(["aten::linear", "aten::mm", HOSTILE, "(unattributed)"])
    ops.get_by_role("button", name="self device").click()  # 2.40 ms is more than 400 us
    expect(names(ops)).to_have_text(["aten::mm", "(unattributed)", HOSTILE, "aten::linear"])
    ops.get_by_role("button", name="self device").click()
    expect(names(ops).first).to_have_text("aten::linear")
    ops.get_by_role("searchbox").fill("ATEN:: mm")
    expect(names(ops)).to_have_text(["aten::mm"])
    ops.get_by_role("searchbox").fill("7x9")
    expect(ops.get_by_role("button", name="No row matches")).to_be_visible()
    ops.get_by_role("tab", name="By shape").click()
    expect(names(ops)).to_have_text([HOSTILE])


def test_a_hostile_name_stays_text_in_tables_labels_legends_and_hovers(visit, hostile):
    page = visit(hostile)
    expect(page).to_have_title("<img src=x> · optap")
    expect(page.locator("#kernels td").get_by_text(HOSTILE, exact=True).first).to_be_visible()
    expect(page.locator("#breakdown .textpoint").filter(has_text=HOSTILE).first).to_be_visible()
    expect(page.locator("#memory .legendtext").first).to_contain_text(HOSTILE[:40])
    hover_shows(page, page.locator("#timeline"), 1.125, 4, f"{HOSTILE}50.0 uslaunched by {HOSTILE[:80]}")
    hover_shows(page, page.locator("#memory"), 2.05, 2, HOSTILE[:40])
    flame = page.locator("#flame-graph")
    hover_shows(page, flame, 4.2, 2, HOSTILE)
    page.mouse.click(*place_of(flame, 4.2, 2))
    expect(flame.locator(".bartext")).to_have_text(["all device time", HOSTILE, HOSTILE])
    for tab in page.get_by_role("tab").all():
        tab.dispatch_event("click")
    page.wait_for_function(ALL_DRAWN)
    assert page.locator("img, image, main a[href^='data'], svg a").count() == 0

    page.get_by_role("tab", name="Chart").first.click()
    assert_follows_a_narrow_window(page)


def test_zooming_the_timeline_takes_merged_events_apart(visit, tmp_path):
    page = visit(write(tmp_path / "report.html", "report", many_ops(tmp_path / "session", 10_000).save()))
    timeline = page.locator("#timeline")
    expect(timeline).to_contain_text("merged into paler bars")
    hover_shows(page, timeline, 50.01, 2, "events, merged")
    for start, end in ((48, 52), (49.95, 50.05)):
        before = x_range(timeline)
        drag(page, timeline, start, end)
        page.wait_for_function(
            "([box, before]) => box.layout.xaxis.range[0] !== before && box.data[0].base[0] > before",
            arg=[timeline.locator(".chart").element_handle(), before[0]],
        )
    assert x_range(timeline) == pytest.approx([49.95, 50.05], abs=0.01)
    expect(timeline.locator(".bartext").filter(has_text="op_499")).to_be_visible()
    timeline.get_by_role("searchbox").fill("op_499")
    expect(timeline.locator(".bartext")).to_have_text(["op_499"])
    timeline.get_by_role("button", name="Reset axes").click()
    page.wait_for_function("() => document.querySelector('#timeline .chart').layout.xaxis.range[1] === 100")

    ops = page.locator("#ops")
    expect(names(ops)).to_have_count(12)
    ops.get_by_role("button", name="Show 100 more of 488").click()
    expect(names(ops)).to_have_count(112)


def test_the_diff_page_draws_sorts_and_follows_a_dark_scheme(visit, tmp_path):
    before, after = training(tmp_path / "a").save(), training(tmp_path / "b", matmul_us=100, odd_name=HOSTILE).save()
    page = visit(write(tmp_path / "diff.html", "diff", before, after))
    expect(page.locator("#largest-changes .textpoint").filter(has_text=HOSTILE).first).to_be_visible()
    rows = page.locator("#ops-and-kernels")
    rows.get_by_role("searchbox").fill("kernel")
    rows.get_by_role("button", name="B - A").click()
    expect(names(rows)).to_have_text([HOSTILE, "scatter", "gemm"])
    page.emulate_media(color_scheme="dark")
    expect(page.locator("#largest-changes .main-svg").first).to_have_css("background-color", "rgb(26, 32, 41)")
