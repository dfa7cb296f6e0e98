"""The page as a reader meets it, in Chromium."""

import pytest

from instep._report import write_report
from instep._report.page import Line, Page
from tests.report import made_up

pytestmark = pytest.mark.slow

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(2)>',
    "</script><!--",
    "=1+1",
    "{title} &amp; \u2028 温度",
    "__proto__",
]


def report(tmp_path, *documents, columns=("a", "b"), **files):
    files.setdefault("forecasts", made_up.forecasts(columns))
    folders = [
        made_up.write_run(tmp_path / each["name"].replace("/", ""), each, **files) for each in documents
    ]
    write_report(folders, tmp_path / "report.html")
    return tmp_path / "report.html"


def chart(page, title):
    figure = page.locator("figure", has=page.locator("figcaption", has_text=title))
    figure.scroll_into_view_if_needed()
    return figure


def point_at(figure, share):
    box = figure.locator(".plot").bounding_box()
    return box["x"] + box["width"] * share, box["y"] + box["height"] / 2


def reading(figure):
    """The tooltip's title, and its value for each line."""
    tip = figure.locator(".tip")
    rows = [row.split("\n") for row in tip.locator("div").all_inner_texts()]
    return tip.locator("strong").inner_text(), dict(rows)


def test_hover_reads_the_chosen_series_and_column(tmp_path, visit):
    page = visit(report(tmp_path, made_up.result()))
    figure = chart(page, "Forecast against truth")
    figure.locator("select[name=series]").select_option("south")
    figure.locator("select[name=column]").select_option("b")
    page.mouse.move(*point_at(figure, 0.999))
    time, values = reading(figure)
    assert time == "2024-01-04 17:00:00+00:00"
    assert figure.locator("select[name=from]").input_value() == "2024-01-03 12:00"
    edges = [float(edge) - made_up.signal(1, 1, 90) for edge in values["90% interval"].split(" to ")]
    assert edges == pytest.approx([-0.003, 0.003], abs=1e-6)
    assert float(values["truth"]) == pytest.approx(made_up.signal(1, 1, 89), abs=1e-6)
    assert float(values["forecast"]) == pytest.approx(made_up.signal(1, 1, 90), abs=1e-6)
    assert float(values["persistence"]) == pytest.approx(made_up.signal(1, 1, 59), abs=1e-6)


def test_the_page_opens_with_the_next_forecast_and_has_its_views_and_maps(tmp_path, visit):
    found = made_up.forecasts(["a", "b"], series=["north"])
    example = found["examples"][0] | {"rows_before_end": 0, "low": [[59] * 30] * 2, "high": [[62] * 30] * 2}
    found["next"] = {"columns": ["a", "b"], "examples": [example], "notes": []}
    found["breakdown"] = [
        {"column": name, "lead": {"model": [size, size], "persistence": [9, 9]}, "coverage": [0.9, 0.9]}
        for name, size in (("a", 1), ("b", 2))
    ]
    states = {"truth": [[1], [2]], "forecast": [[1.5], [None]]}
    cells = {"latitudes": [60, 0], "longitudes": [350], "places": [[0], [1]], "weights": {"0": 1}}
    found["maps"] = [{"variable": "t", "units": "K", "layers": 1, "time": "noon", "states": states, **cells}]
    page = visit(report(tmp_path, made_up.result(), forecasts=found), timezone_id="Asia/Tokyo")
    assert page.locator("h2").first.inner_text() == "Next forecast"
    first = page.locator("figure").first
    assert "Wed 3 Jan" in first.locator(".plot text").all_text_contents()
    page.mouse.move(*point_at(first, 0.999))
    assert reading(first)[1]["90% interval"] == "59 to 62"
    page.locator(".choices > .pickers select").select_option("b")
    lead = page.locator(".choice:not([hidden]) figure", has_text="Error by lead time")
    lead.locator(".curve").first.wait_for(state="attached")
    lead.locator(".plot").hover()
    assert reading(lead)[1] == {"lstm": "2", "last row": "9"}
    maps = chart(page, "t in K at noon")
    maps.locator("canvas").first.hover(position={"x": 5, "y": 5})
    assert reading(maps) == ("60°N 10°W", {"forecast": "1.5", "truth": "1"})


def test_zoom_keys_and_legend(tmp_path, visit):
    page = visit(report(tmp_path, made_up.result(epochs=100)))
    figure = chart(page, "Loss by epoch")

    def last_epoch():
        page.mouse.move(*point_at(figure, 0.995))
        return int(reading(figure)[0].removeprefix("epoch "))

    assert last_epoch() == 100
    page.mouse.move(*point_at(figure, 0.3))
    page.mouse.down()
    page.mouse.move(*point_at(figure, 0.55))
    page.mouse.up()
    edge = last_epoch()
    assert 45 <= edge <= 55
    page.keyboard.press("ArrowLeft")
    assert reading(figure)[0] == f"epoch {edge - 1}"
    figure.get_by_role("button", name="Reset zoom").click()
    figure.get_by_role("button", name="training").click()
    assert last_epoch() == 100
    assert list(reading(figure)[1]) == ["validation"]
    figure.get_by_role("button", name="validation").click()
    assert figure.locator(".curve").count() == 0


def test_bars_are_to_scale_and_tables_sort_by_value(tmp_path, visit):
    document = made_up.result(columns="abcdefghijkl")
    document["ranks"][1] = made_up.account(1, compute=5.0, wait=5.2)
    page = visit(report(tmp_path, document))
    figure = chart(page, "Wall time of each rank")
    first, second = (figure.locator(".bar").nth(rank).locator(".part").nth(2) for rank in (0, 1))
    assert first.bounding_box()["width"] == pytest.approx(2 * second.bounding_box()["width"], rel=0.01)
    second.hover()
    assert reading(figure)[1]["wait"] == "5.2 s · 38.0%"
    table = page.locator("table", has_text="Column")
    table.get_by_role("button", name="RMSE").click()
    assert table.locator("td:first-child").all_inner_texts() == list("lkjihgfedcba")


def test_64_ranks_and_1000_epochs_stay_under_5_mb(tmp_path, visit):
    columns = [f"bus {number}" for number in range(136)]
    document = made_up.result(ranks=64, epochs=1000, columns=columns)
    path = report(tmp_path, document, forecasts=made_up.forecasts(columns, series="abcdefgh"))
    assert path.stat().st_size < 5_000_000
    page = visit(path)
    assert page.locator(".bar").count() == 64
    assert chart(page, "Loss by epoch").locator(".curve").first.get_attribute("d").count("L") == 999


def test_names_stay_text(tmp_path, visit):
    documents = [made_up.result(name, columns=HOSTILE) for name in HOSTILE]
    for name, document in zip(HOSTILE, documents, strict=True):
        document["config"] |= {"model": name, name: name}
        document["ranks"][0] = made_up.account(0, host=name, **{name: 30.0})
    forecasts = made_up.forecasts(HOSTILE, series=HOSTILE)
    for place, chosen in (("one", documents[:1]), ("all", documents)):
        page = visit(report(tmp_path / place, *chosen, forecasts=forecasts))
        page.evaluate("document.querySelectorAll('details').forEach((fold) => fold.open = true)")
        assert page.locator("select[name=column] option").all_text_contents() == HOSTILE
        assert page.locator("select[name=series] option").all_text_contents() == HOSTILE
        assert page.locator("img").count() == 0
        assert page.locator("script").count() == 2
        assert set(HOSTILE) <= set(page.locator("td").all_text_contents())


def test_runs_share_the_forecast_chart(tmp_path, visit):
    page = visit(report(tmp_path, made_up.result("wide"), made_up.result("deep", mse=0.1)))
    names = chart(page, "Forecast against truth").locator("[aria-pressed]").all_inner_texts()
    assert names == ["persistence", "truth", "wide", "deep"]
    assert "deep has the least test error" in page.locator(".notice").first.inner_text()
    page.locator("summary", has_text="wide").click()
    page.locator("details[open] .bar").first.wait_for()


def test_phone_layout_touch_and_dark(tmp_path, visit):
    name = "a-very-long-name-with-no-spaces" * 3
    path = report(tmp_path, made_up.result(name, columns=[name, "b"]), columns=[name, "b"])
    page = visit(path, viewport={"width": 360, "height": 740}, has_touch=True, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    figure = chart(page, "Error by lead time")
    page.touchscreen.tap(*point_at(figure, 0.98))
    assert reading(figure)[0] == "rows ahead 30"

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    assert brightness() < 40
    page.locator("#theme").click()
    assert brightness() > 220


def test_awkward_numbers_draw_without_error(tmp_path, visit):
    shapes = {
        "one point": ([3], [5.0]),
        "constant": ([1, 2, 3], [0.0, 0.0, 0.0]),
        "gaps": ([1, 2, 3, 4], [1.0, None, float("nan"), float("inf")]),
        "signs": ([-1, 0, 1], [-1.0, 0.0, 1.0]),
        "huge": ([1, 2], [1e-300, 1e300]),
        "close": ([1e9, 1e9 + 1], [1.0, 1.0 + 1e-15]),
    }
    built = Page("awkward")
    for title, (x, y) in shapes.items():
        for logarithmic in (False, True):
            built.lines(title, [Line(title, x, y)], log_x=logarithmic, log_y=logarithmic)
    built.stacked_bars("nothing", ["a", "b"], {"x": [0, 0], "y": [float("nan"), 0]})
    built.write(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert page.locator(".plot[viewBox]").count() == 2 * len(shapes) + 1
    assert "NaN" not in page.locator("main").inner_html()
