import json
import re
import shutil
from dataclasses import replace

import pytest

from controller.bench.accuracy import Accuracy
from controller.bench.loads import Load, RateSearch, Step
from controller.bench.machine import ProcessUse, Usage
from controller.bench.report import render
from controller.bench.report.charts import linear_axis, log_axis
from controller.bench.results import EngineResults, LoadFacts
from tests.support.bench import record, results_of, row

HOSTILE = '<script>alert("x")</script>{{7*7}}'


def compared(**options):
    direct = record([row(tick / 5, 4, windows=1) for tick in range(120)], "direct", direct=True)
    return results_of(direct, record([row(tick / 5) for tick in range(120)]), **options)


def cells(page, line):
    (found,) = re.findall(rf"<tr><th>{re.escape(line)}</th>(.*?)</tr>", page, re.DOTALL)
    return re.findall(r"<td[^>]*>(.*?)</td>", found)


def test_the_page_gives_the_finding_and_says_what_is_modelled_or_not_known():
    page = render(compared())
    assert "adaptive missed 0.0% of requests, against 100.0% for direct" in page
    assert "modelled engine" in page and "modelled" not in render(compared(modelled=False))
    assert cells(page, "Inference alone") == ["not known", "0.0500"]
    assert cells(page, "GPU busy / peak memory") == ["none", "none"]
    assert cells(page, "L = λW") == ["holds", "holds"]
    assert 'class="cautions"' not in page
    quick = re.findall(r"<td[^>]*>(.*?)</td>", page.partition("<h2>Objectives")[2].partition("</section>")[0])
    assert quick[:4] + quick[7:10] == [
        "120",
        "0.0%",
        "broken",
        "4.00\N{NO-BREAK SPACE}s",
        "120",
        "100.0%",
        "holds",
    ]


def test_the_page_needs_nothing_else_and_users_names_stay_text():
    page = render(results_of(record([row(0, outcome="failed", error=HOSTILE)], HOSTILE), name=HOSTILE))
    assert "&lt;script&gt;" in page and "{{7*7}}" in page
    assert not re.search(r"<script|src=|href=|url\(|@import", page)


def test_the_load_is_stated_with_the_recordings_beside_it():
    results = compared()
    assert "besides:" not in render(results)
    results.load = LoadFacts.of(Load("starvation"))
    assert "besides:\n  - {audio: 30s, every: 10s}\n" in render(results)


def test_doubts_come_before_the_figures():
    page = render(results_of(record([row(tick / 5, lag_s=0.5) for tick in range(50)], unseen=9)))
    header = page.partition("</header>")[0]
    assert all(words in header for words in ("law fails", "fell behind", "under 100 requests"))


@pytest.mark.parametrize(("engine_cores", "warns"), [(1.8, False), (0.4, True)])
def test_full_cpus_are_a_doubt_only_if_the_engine_did_not_get_them(engine_cores, warns):
    run = replace(record([row(0)]), usage=Usage({"engine": ProcessUse(engine_cores, 1)}, 1.0, None))
    assert ("nearly full" in render(results_of(run, modelled=False))) is warns


def test_a_sweep_has_accuracy_and_memory_in_each_row_and_keeps_the_row_that_failed():
    results = results_of(record([row(0)], "baseline"), modelled=False)
    (baseline,) = results.engines
    variant = replace(
        baseline, label="batch 4", facts=replace(baseline.facts, batch=4), runs=[record([row(0)], "batch 4")]
    )
    variant.accuracy, variant.peak_memory_bytes = Accuracy(0.172, 43, 700, 0), 300 * 2**20
    results.engines += [variant, EngineResults("compute-type float16", failure="no float16 here")]
    sweep = render(results).partition("One setting at a time")[2].partition("</table>")[0]
    assert all(
        text in sweep for text in ('"changed">4<', "17.2%", "300\N{NO-BREAK SPACE}MiB", "no float16 here")
    )


def test_the_json_is_versioned_and_has_null_for_what_is_not_known():
    document = json.loads(compared().as_json(), parse_constant=pytest.fail)
    direct, adaptive = document["engines"][0]["runs"]
    assert (document["version"], document["unfinished"]) == (1, None)
    assert (direct["work"]["inference_rtf"], adaptive["work"]["inference_rtf"]) == (None, 0.05)


@pytest.mark.parametrize(
    "values", [[], [0], [1], [0.3], [0.0004, 0.001], [0.07, 950], [None, float("nan"), 23]]
)
@pytest.mark.parametrize("fit", [linear_axis, log_axis])
def test_an_axis_holds_its_values_with_a_few_ticks(fit, values):
    axis = fit(values)
    assert 2 <= len(axis.ticks) <= 8
    assert all(axis.low <= value <= axis.high for value in values if value and value == value)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_fits_a_phone_and_draws_its_lines():
    from playwright.sync_api import sync_playwright

    results = compared(name="a-long-name-" * 9)
    results.engines[0].searches.append(search := RateSearch("adaptive", 30))
    search.add(Step(12, 360, 1, 2, [], True, True))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.set_content(render(results))
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator(".timelines polyline").first.bounding_box()["width"] > 200
        assert "at least 12" in page.locator(".summary").inner_text()
        browser.close()


def test_with_several_models_it_shows_each_and_the_share_that_moved():
    served_by = ["large", "large", "large", "small"]
    results = results_of(record([row(at, model="large", served_by=it) for at, it in enumerate(served_by)]))
    assert "Moved" not in render(results)
    (engine,) = results.engines
    engine.other_models = [EngineResults(HOSTILE, replace(engine.facts, name="half"), engine.capacity)]
    page = render(results)
    assert "<td>25.0%</td>" in page and "half (modelled)" in page and HOSTILE not in page
