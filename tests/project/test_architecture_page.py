"""The IR and the C in docs/architecture.md are what the compiler prints for the page's model."""

import re
from pathlib import Path

import nbuild
import numpy as np
from support.small_models import make_model_from_text

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()


def list_lines(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)).splitlines()


def test_excerpts_match_the_compiler_output(capsys):
    random = np.random.default_rng(0)
    constants = {
        name: random.random(8, "f") + 0.5 for name in ("scale", "shift", "mean", "variance")
    }
    weights = random.standard_normal((8, 3, 3, 3), "f")
    model = make_model_from_text("\n".join(list_lines("onnx")), weights=weights, **constants)
    bundle = nbuild.build(model, "rpi5", threads=1, dump_ir=True, selftest=False)
    sources = "".join(path.read_text() for path in bundle.path.glob("src/model/*.c"))
    for language, text in (("ir", capsys.readouterr().out), ("c", sources)):
        lines = list_lines(language)
        patterns = [".*".join(map(re.escape, line.strip().split("..."))) for line in lines]
        assert patterns and [each for each in patterns if not re.search(each, text)] == []
