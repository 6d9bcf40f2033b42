"""`inspect --html`, as Chromium lays it out."""

import html
import json
import os
import re
import shlex
import subprocess

import pytest
from support.commands import random_normal, run_cli, write_model
from support.tools import require_program

MARKUP = "<img src=x onerror=document.title='ran'>"
MODEL_TEXT = f"""net (float[1, 8, 6, 6] x, double[4] d) => (float[1, 8, 6, 6] y, double[4] e) {{
    ["{MARKUP}"] a = Conv <pads = [1, 1, 1, 1]> (x, w)
    b = Conv <pads = [1, 1, 1, 1]> (a, w)
    c = Conv <pads = [1, 1, 1, 1]> (b, w)
    y = Add(a, c)
    [wide] e = Mul(d, d)
}}"""
PROBE = """<script>
const all = query => [...document.querySelectorAll(query)];
document.body.textContent = JSON.stringify({
  stages: all(".stages td.backend")
    .map(x => [x.innerText, getComputedStyle(x, "::before").backgroundColor]),
  bars: all(".bar").map(x => x.getBoundingClientRect().width),
  blocks: all(".block").map(x => x.getBoundingClientRect()),
  frame: document.querySelector(".frame").getBoundingClientRect(),
  fallbacks: document.querySelector(".fallbacks").innerText,
  text: document.body.innerText,
  loads: all("img, link, iframe, [src]").length + performance.getEntriesByType("resource").length,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
});
</script>"""
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --host-resolver-rules=MAP\\ *\\ ~NOTFOUND
    --dump-dom"""


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    """Return the report, and the browser's measurements of its page."""
    browser = require_program("chromium", package="chromium")
    directory = tmp_path_factory.mktemp("page")
    model, page = (
        write_model(directory / "net.onnx", MODEL_TEXT, w=random_normal(8, 8, 3, 3)),
        directory / "page.html",
    )
    report = json.loads(run_cli("inspect", model, "--html", page, "--json"))
    page.write_text(page.read_text() + PROBE)
    flags = [
        *shlex.split(FLAGS),
        f"--user-data-dir={directory}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    result = subprocess.run(
        [browser, *flags, page.as_uri()], capture_output=True, text=True, timeout=120
    )
    return report, json.loads(html.unescape(re.search("<body>(.*)</body>", result.stdout, re.S)[1]))


def test_stages_show_backend_color_and_cost(rendered):
    report, page = rendered
    assert [name for name, _ in page["stages"]] == [entry["backend"] for entry in report["stages"]]
    assert len(set(map(tuple, page["stages"]))) == len({color for _, color in page["stages"]}) == 2
    costs = [entry["estimated_cycles"] for entry in report["stages"]]
    shares = [width / max(page["bars"]) for width in page["bars"]]
    assert shares == pytest.approx([cost / max(costs) for cost in costs], abs=0.01)


def test_blocks_are_drawn_at_their_offsets_and_live_ranges(rendered):
    report, page = rendered
    frame, total, steps = page["frame"], report["memory_bytes"]["host"], len(report["stages"])
    assert report["blocks"]
    for block, box in zip(report["blocks"], page["blocks"], strict=True):
        heights = [(frame["bottom"] - box[edge]) / frame["height"] for edge in ("bottom", "top")]
        times = [(box[edge] - frame["left"]) / frame["width"] for edge in ("left", "right")]
        offsets = block["offset"], block["offset"] + block["bytes"]
        assert heights == pytest.approx([offset / total for offset in offsets], abs=0.01)
        assert times == pytest.approx(
            [block["first"] / steps, (block["last"] + 1) / steps], abs=0.01
        )


def test_each_fallback_has_its_reason(rendered):
    report, page = rendered
    reasons = [
        entry["reason"] for decision in report["placement"] for entry in decision["refusals"]
    ]
    assert reasons and all(text in page["fallbacks"] for text in ["Mul wide", *reasons])


def test_page_is_self_contained_and_escapes_names(rendered):
    _, page = rendered
    assert (page["loads"], page["overflow"]) == (0, 0) and MARKUP in page["text"]
