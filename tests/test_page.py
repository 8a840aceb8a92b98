"""`report.html`, in a real browser."""

import importlib.util
import re
import shutil

import pytest
from journals import Synthetic, example
from support import harness, require

from harness.report import charts, page
from harness.results.profiles.records import Profile, ProfiledCell, Total
from harness.results.records import GroupInfo
from harness.results.summary import summarise

PHONE = {"width": 360, "height": 740}
HOSTILE = '</svg></pre><script>document.title="hit"</script><img src=x id="a">$\\frac{$ &lt; 模型'


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    require(importlib.util.find_spec("playwright"), "playwright is not installed")
    require(shutil.which("chromium"), "Chromium is not installed")
    from playwright.sync_api import sync_playwright

    file = tmp_path_factory.mktemp("page") / "report.html"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def visit(html, **options):
            file.write_text(html, encoding="utf-8")
            tab = browser.new_page(**{"java_script_enabled": False, "offline": True, **options})
            tab.requests = []
            tab.on("request", lambda request: tab.requests.append(request.url))
            tab.goto(file.as_uri())
            return tab

        yield visit
        browser.close()


@pytest.fixture(scope="module")
def html():
    return page.render(example().results())


def style(tab, selector, name):
    return tab.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}")


def contrast(*colours):
    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        return sum(w * part**2.2 for w, part in zip((0.2126, 0.7152, 0.0722), parts, strict=True))

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_the_first_screen_has_the_recommendations(visit, html):
    tab = visit(html)
    assert [url[:5] for url in tab.requests] == ["file:"]
    cards, grid = tab.locator(".card"), tab.locator(".grid").first
    assert cards.first.inner_text().startswith("net, batch 1: deploy ort-cpu")
    box = cards.nth(1).bounding_box()
    assert box["y"] + box["height"] < tab.viewport_size["height"]
    assert grid.locator(".best").first.inner_text() == "43.2 (35.4-52.8) fastest"
    note = grid.locator("td", has_text="crashed").locator("a").get_attribute("href")
    assert tab.locator(note).inner_text().startswith("Crashed in the load phase: SIGSEGV")


def test_everything_is_below(visit, html):
    text = visit(html).locator("main").text_content()
    for expected in (
        "Latency, batch 4", "Throughput against batch size", "Speed against error, batch 1",
        "Start-up, batch 1", "Memory, batch 1", "Every run in order, batch 1", "Latency by shape",
        "length=128", "The machine was busy", "install a driver", "Example CPU, 4 cores",
        "mean of the last 10", "harness run matrix.yaml", "models: [net]",
    ):  # fmt: skip
        assert expected in text


def test_the_charts_are_to_scale_in_their_runtimes_colours(visit, html):
    tab = visit(html)

    def drawn(title, runtime, kind="fill"):
        figure = tab.locator("figure", has_text=title).first
        return figure.locator(f'path[style*="{kind}: {charts.colour(runtime)}"]')

    ort, torch = (drawn("Latency, batch 1", name).bounding_box() for name in ("ort", "torch"))
    assert ort["x"] == torch["x"]
    assert torch["width"] / ort["width"] == pytest.approx(88 / 43.33, rel=0.01)

    traces, kept = drawn("Every run", "ort", "stroke"), drawn("Every run", "ort").bounding_box()
    assert [trace.get_attribute("d").count("L") + 1 for trace in traces.all()] == [20] * 3
    run = traces.first.evaluate("node => node.getBoundingClientRect().width") / 19
    assert kept["width"] / run == pytest.approx(10, rel=0.02)


def test_it_fits_a_phone(visit, html):
    tab = visit(html, viewport=PHONE)
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    boxes = tab.evaluate(
        "[...document.querySelectorAll('svg text')].map(t => t.getBoundingClientRect().toJSON())"
    )
    assert min(box["left"] for box in boxes) >= 0
    assert max(box["right"] for box in boxes) <= PHONE["width"]
    assert min(box["height"] for box in boxes) >= 10


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_in_both_schemes(visit, html, scheme):
    tab = visit(html, color_scheme=scheme)
    paper = style(tab, "body", "backgroundColor")
    assert (contrast(paper, "0 0 0") < 2) == (scheme == "dark")
    for selector, name in (("svg text", "fill"), (".quiet", "color"), (".bad", "color")):
        assert contrast(paper, style(tab, selector, name)) > 4.5
    for swatch in tab.locator(".key .swatch").all():
        assert contrast(paper, swatch.evaluate("n => getComputedStyle(n).backgroundColor")) > 3
    tab.emulate_media(media="print")
    assert style(tab, "body", "backgroundColor") == "rgb(255, 255, 255)"
    assert contrast("255 255 255", style(tab, "svg text", "fill")) > 10


@pytest.mark.parametrize("machines", [1, 2])
def test_text_stays_text(visit, machines):
    run = Synthetic()
    run.records[0] = run.records[0].replace(matrix=HOSTILE, command=HOSTILE)
    for number in range(machines):
        run.machine(f"m{number + 1}", name=HOSTILE, cpu=HOSTILE)
        groups = [GroupInfo(dims={HOSTILE: size}) for size in (1, 2)]
        run.workload(HOSTILE, weights=HOSTILE, groups=groups)
        run.cell('<b id="a">$x^$', 1, HOSTILE, spec={"runtime": HOSTILE}, notes=[HOSTILE])
        run.cell(HOSTILE, 2, HOSTILE, spec={"runtime": "ort"})
        run.stop("ort-cuda", "failed", HOSTILE, HOSTILE, remedy=HOSTILE, log=HOSTILE, phase=HOSTILE)
    tab = visit(page.render(run.results()), java_script_enabled=True, viewport=PHONE)
    assert tab.locator("script, img, #a").count() == 0
    assert HOSTILE in tab.locator(".verdict").first.inner_text()
    assert '<b id="a">$x^$' in tab.locator("svg text").all_text_contents()
    assert tab.locator("pre").all_inner_texts() == [HOSTILE, HOSTILE]
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_many_machines_stay_readable_and_print_in_full(visit, monkeypatch):
    monkeypatch.setattr(page, "MOST_CHARTS", 6)
    runs = [Synthetic(f"machine {number}") for number in range(1, 7)]
    for number, run in enumerate(runs, 1):
        run.cell("ort-cpu", 10 * number)
        run.cell("torch-cpu", 30 * number)
    tab = visit(page.render(summarise(record for run in runs for record in run.records)))
    assert tab.locator("#verdict").inner_text().startswith("net: machine 1 is fastest")
    assert "6.00x" in tab.locator("#machines table").first.inner_text()
    assert tab.locator("figcaption b").all_text_contents() == ["Latency, batch 1"] * 6
    assert "Charts left out" in tab.locator("#each").text_content()
    shown = "node => node.checkVisibility()"
    assert not tab.locator(".grid").last.evaluate(shown)
    tab.emulate_media(media="print")
    assert tab.locator(".grid").last.evaluate(shown)


def test_a_profile_adds_the_operators(visit, tmp_path):
    run = Synthetic()
    run.cell("ort-cpu", 10)

    def profiled(target, ms):
        total = Total(name="convolution", count=3, mean_ms=ms, share=1)
        return ProfiledCell(
            model="net", batch_size=1, target=target, status="ok", runs=10, warmup_runs=10,
            run_ms=ms, total=total, families=[total], types=[total],
        )  # fmt: skip

    cells = [profiled("ort-cpu", 7.25), profiled("torch-cpu", 14.5)]
    profile = Profile(harness="0.1.0", machine=run.records[1].machine, mode="full", cells=cells)
    (tmp_path / "profile").mkdir()
    (tmp_path / "profile" / "profile.json").write_text(profile.model_dump_json())
    out = tmp_path / "out"
    harness("report", run.write(tmp_path / "run"), tmp_path / "profile", "--out", out)
    (out / "report.html").unlink()
    harness("report", out)  # the profile came along
    operators = visit((out / "report.html").read_text(encoding="utf-8")).locator(".operators")
    row = operators.locator("tr", has_text="convolution").first.inner_text()
    assert re.search(r"7\.25.*14\.5", row)


def test_a_spike_in_a_long_trial_is_drawn():
    run = Synthetic(runs=50_000, trials=1)
    run.cell("ort-cpu", 1, samples_ns=[10**6] * 30_001 + [9 * 10**6] + [10**6] * 19_998)
    html = page.render(run.results())
    [trace] = re.findall(r'<path d="([^"]*)"[^>]*stroke: #2b8fd0', html)
    assert len(set(re.findall(r"[ML] \S+ (\S+)", trace))) == 2
    assert len(html) < 50_000


def test_nothing_measured_gives_a_page_with_no_chart():
    run = Synthetic()
    assert "before it planned any cell" in page.render(run.results())
    run.stop("ort-cuda", "unavailable", "no GPU")
    html = page.render(run.results())
    assert "no target has a valid figure" in html
    assert "<svg" not in html
