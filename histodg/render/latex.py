"""Writes LaTeX that pdflatex compiles with the standard packages, whatever the names hold."""

import re
from dataclasses import replace

from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from histodg.render.document import Block, Command, Document, Items, Paragraph, Section
from histodg.render.formats import printable
from histodg.render.table import Table, TableEntry, shade_colour

ROWS_ON_A_PAGE = 50

PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=18mm]{geometry}
\usepackage[table]{xcolor}
\usepackage{booktabs,graphicx}
\setlength{\parindent}{0pt}
\raggedright
% Shrinks a table that is wider or taller than the page.
\newsavebox{\fitted}
\newcommand{\fit}[1]{%
  \sbox{\fitted}{#1}%
  \ifdim\wd\fitted>\linewidth \sbox{\fitted}{\resizebox{\linewidth}{!}{\usebox{\fitted}}}\fi
  \ifdim\dimexpr\ht\fitted+\dp\fitted\relax>0.85\textheight
    \sbox{\fitted}{\resizebox*{!}{0.85\textheight}{\usebox{\fitted}}}\fi
  \usebox{\fitted}}
\begin{document}
"""

_EXCEPTIONS = [
    # Bare, these would be read as an argument of the line break before them, or form ligatures.
    (re.compile(r"[\[\]*`'-]"), r"{\g<0>}"),
    (re.compile(r"\|"), r"\\textbar"),
    (re.compile('"'), r"\\texttt{\\char34}"),
    # pylatexenc has commands for these too, but they need fonts and packages of their own.
    (
        re.compile(r"[^\x00-\u017fα-ω†‡–—‘’“”…≤≥]|[ŉĄąĘęĮįŲųĐđŊŋÐðÞþ«»]"),
        lambda match: _code_point(match[0]),
    ),
]


def _code_point(character: str) -> str:
    return f"{{[U+{ord(character):04X}]}}"


_ENCODER = UnicodeToLatexEncoder(
    conversion_rules=[UnicodeToLatexConversionRule(RULE_REGEX, _EXCEPTIONS), "defaults"],
    replacement_latex_protection="braces",
    unknown_char_policy=_code_point,
    unknown_char_warning=False,
)


def latex_text(text: str) -> str:
    """Escapes a text. A character that the standard fonts lack is spelled as its code point."""
    return str(_ENCODER.unicode_to_latex(printable(text)))


def _cell(entry: TableEntry) -> str:
    text = latex_text(entry.text)
    if entry.label is None:
        text = text.replace("{-}", "$-$")
    return (
        text if entry.shade is None else rf"\cellcolor[HTML]{{{shade_colour(entry.shade)}}}{text}"
    )


def tabular(table: Table) -> str:
    """Writes a table that needs booktabs, and xcolor with its `table` option."""
    alignment = "".join("l" if table.is_text(i) else "r" for i in range(len(table.header)))
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(map(latex_text, table.header)) + r" \\",
        r"\midrule",
        *(" & ".join(map(_cell, row)) + r" \\" for row in table.rows),
        *([r"\midrule", " & ".join(map(_cell, table.chance)) + r" \\"] if table.chance else []),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _titled_table(table: Table) -> str:
    notes = "".join(rf"{{\footnotesize {latex_text(note)}\par}}" + "\n" for note in table.notes)
    return (
        "\\begin{minipage}{\\linewidth}\\raggedright\n"
        f"\\textbf{{{latex_text(table.title)}}}\\par\\smallskip\n"
        f"\\fit{{{tabular(table).strip()}}}\\par\\smallskip\n"
        f"{notes}\\end{{minipage}}\\par\\bigskip\n"
    )


def _parts(table: Table) -> list[Table]:
    """Cuts a long table into pages, since shrinking it to one would make it illegible."""
    starts = range(0, max(len(table.rows), 1), ROWS_ON_A_PAGE)
    *earlier, last = (table.rows[start : start + ROWS_ON_A_PAGE] for start in starts)
    parts = [replace(table, rows=rows, notes=[], chance=None) for rows in earlier]
    return [*parts, replace(table, rows=last)]


def _paragraph(text: str) -> str:
    return f"{latex_text(text)}\\par\\smallskip\n"


def _latex(block: Block, heading: str) -> str:
    match block:
        case Paragraph() | Command():
            return _paragraph(block.text)
        case Items(numbered=True):
            return "".join(_paragraph(f"{n}. {line}") for n, line in enumerate(block.lines, 1))
        case Items():
            return "".join(map(_paragraph, block.lines))
        case Table():
            return "\\medskip\n" + "".join(map(_titled_table, _parts(block)))
        case Section() if block.style != "appendix":
            body = "".join(_latex(inner, "subsection") for inner in block.blocks)
            return f"\\{heading}*{{{latex_text(block.title)}}}\n{body}\n" if body else ""
    return ""


def latex_document(document: Document) -> str:
    """Writes a document's sentences and tables, without its figures."""
    body = "".join(_latex(block, "section") for block in document.blocks)
    return f"{PREAMBLE}{body}\\end{{document}}\n"
