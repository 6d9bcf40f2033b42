import pytest
from nbuild import NbuildError
from nbuild.emit import check_bundle_name
from nbuild.emit.c_text import reindent_source


def test_reindent_ignores_braces_in_comments_and_literals():
    expected = """\
#define TWICE(x) { \\
    x; x; }
/* A comment {
 * of two lines */
int f(int a,
    int b) {
    const char *text = "{ /* \\" ";
    int list[] = {
        g(1, 2),
        '{',
    };

    switch (a) {
    case 1:
        if (b) // }
            return g(a,
            b);
    default:
        break;
    }
#pragma once
    if (a) {
        b++;
    } else {
        b--;
    }
}
"""
    misindented = "\n\n" + "\n".join(
        " " * (n % 7) + line for n, line in enumerate(expected.split("\n"))
    )
    assert reindent_source(misindented.replace(";\n \n", ";\n\n\n")) == expected


@pytest.mark.parametrize(
    "name", ["", "1st", "a-b", "é", "_x", "x\n", "nb", "NB_x", "stdio", "m", "STATIC"]
)
def test_invalid_or_reserved_name_is_rejected(name):
    with pytest.raises(NbuildError, match="--name"):
        check_bundle_name(name)
