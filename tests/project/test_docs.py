"""The manual's commands run, in a copy of examples/digits, and its links resolve.

Commands that need a board or a card, and those outside `sh` blocks, are only parsed.
"""

import re
import shlex
import shutil
import subprocess
import sys

import nbuild
import numpy as np
import pytest
from nbuild.cli import cli
from support.commands import DIGITS, ROOT, run_cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_PAGES = [
    ROOT / name for name in ("CHANGELOG.md", "benchmarks/README.md", "examples/README.md")
]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def list_code_blocks(page):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.M | re.S)


def list_commands(page, program):
    for language, text in list_code_blocks(page):
        for line in text.replace("\\\n", "").splitlines():
            if re.match(rf"\s*(\$ )?{program}( |$)", line):
                arguments = shlex.split(line.strip().removeprefix("$ "), comments=True)
                yield language, arguments[1:]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual") / "digits"
    shutil.copytree(DIGITS, directory, ignore=shutil.ignore_patterns("out"))
    for name in ("model.onnx", "net.onnx"):
        shutil.copy(directory / "digits.onnx", directory / name)
    np.savez(directory / "in.npz", image=np.load(directory / "samples.npz")["image"][:1])
    nbuild.build(directory / "digits.onnx", "aarch64", directory / "out")
    return directory


@for_each_page
def test_commands_run(work_dir, example_directory, page):
    shutil.copytree(example_directory, work_dir, dirs_exist_ok=True)
    for language, arguments in list_commands(page, "nbuild"):
        if language == "sh" and not re.search("ssh://|/dev/", " ".join(arguments)):
            run_cli(*arguments)
        else:
            name, *options = (
                arguments if arguments[0] in cli.list_commands(None) else ["build", *arguments]
            )
            cli.get_command(None, name).make_context(name, options)
    for language, text in list_code_blocks(page):
        if language == "python" and "import nbuild\n" in text:
            subprocess.run([sys.executable, "-c", text], check=True)


@for_each_page
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for _, arguments in list_commands(page, "make"):
        assert {argument for argument in arguments if "=" not in argument} <= set(targets)


@pytest.mark.parametrize(
    "page", [*PAGES, *OTHER_PAGES], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_readme_c_example_compiles_and_runs(work_dir, example_directory):
    (text,) = (text for language, text in list_code_blocks(ROOT / "README.md") if language == "c")
    bundle = nbuild.build(example_directory / "net.onnx", "host")
    main = """int main(void) { static float x[64], y[10]; float sum = 0;
        if (predict(x, y) != NB_OK) return 2;
        for (int i = 0; i < 10; i++) sum += y[i];
        return sum < 0.99f || sum > 1.01f; }"""
    (work_dir / "main.c").write_text(text + main)
    paths = [f"-I{bundle.path}/include", bundle.path / "lib/libnet.a"]
    subprocess.run(["gcc", "-Wall", "-Wextra", "-Werror", "main.c", *paths, "-pthread"], check=True)
    subprocess.run("./a.out", check=True)


def test_demo_reports_accuracy(example_directory):
    script = [sys.executable, example_directory / "predict.py", example_directory / "out"]
    match = re.search(r"aarch64: (\d+) of 300", subprocess.check_output(script, text=True))
    assert int(match[1]) > 285
