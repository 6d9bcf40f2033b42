"""Formats C text: string literals, comments and indentation."""

import re

_MAX_COMMENT_LENGTH = 200
_LITERAL_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|/\*.*?\*/|//.*|/\*.*""")
_LABEL = re.compile(r"(case\b.*|default):")


def format_string_literal(text: str) -> str:
    """Return `text` as a C string literal. A `?` is escaped, since it could start a trigraph."""
    raw = text.encode(errors="backslashreplace").decode("latin-1")
    return '"' + re.sub(r'[^ -~]|["\\?]', lambda match: f"\\{ord(match[0]):03o}", raw) + '"'


def escape_comment(text: str) -> str:
    """Return `text` as one line of ASCII that can neither end a comment nor start one."""
    if len(text) > _MAX_COMMENT_LENGTH:
        text = text[:_MAX_COMMENT_LENGTH] + "..."
    escaped = text.encode("unicode_escape").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", r"\\", escaped)


def reindent_source(source: str) -> str:
    """Indent `source` by its brace depth, in place of the indentation that templates produce."""
    lines: list[str] = []
    depth, is_continuation, in_comment, in_directive = 0, False, False, False
    for line in map(str.strip, source.splitlines()):
        if in_comment:
            lines.append(f"{'    ' * depth} {line}".rstrip())
            in_comment = "*/" not in line
        elif in_directive or line.startswith("#"):
            lines.append("    " * in_directive + line)
            in_directive = line.endswith("\\")
        elif line:
            matches = _LITERAL_OR_COMMENT.findall(line)
            in_comment = bool(matches) and matches[-1][:2] == "/*" and matches[-1][-2:] != "*/"
            code = _LITERAL_OR_COMMENT.sub(
                lambda match: "" if match[0][0] == "/" else "0", line
            ).strip()
            is_dedented = code.startswith("}") or bool(_LABEL.match(code))
            has_hanging_indent = is_continuation and not code.startswith(("{", "}"))
            lines.append("    " * (depth - is_dedented + has_hanging_indent) + line)
            depth += code.count("{") - code.count("}")
            if code:
                open_parentheses = code.count("(") - code.count(")")
                ends_item = (
                    code[-1] == ","
                    and open_parentheses <= 0
                    and not (is_continuation and open_parentheses == 0)
                )
                is_continuation = not (code[-1] in ";{}:" or ends_item)
        elif lines and lines[-1]:
            lines.append("")
    return "\n".join(lines).rstrip() + "\n"
