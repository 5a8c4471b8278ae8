"""Write plain text and tables as LaTeX that pdflatex compiles with booktabs alone."""

import re
import unicodedata
from collections.abc import Sequence

_LINE_CHARACTERS = 72  # about as many as fit a line of \small type; a wider table wraps its cells
_TEXT = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "`": "textasciigrave"}
_MATH = {"×": r"\times", "−": "-", "±": r"\pm", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "✓": r"\surd"}
_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"\\{name}{{}}" for sign, name in _TEXT.items()},
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: f"${command}$" for sign, command in _MATH.items()},
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
    "²": "$^2$",
    '"': r"\texttt{\char34}",
    "\xa0": "~",
}


def escape(text: str) -> str:
    """Make `text` print as it is written."""
    escaped = re.sub(r"\s+", " ", text.translate(str.maketrans(_ESCAPES))).strip()
    # Two hyphens would join into a dash, and the line above would take a leading [ or * as its option.
    return re.sub(r"^(?=[\[*])|(?<=-)(?=-)", "{}", escaped)


def booktabs(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str, label: str) -> str:
    """Lay out cells of plain text as a floating table."""
    columns = list(zip(header, *rows, strict=True))
    widths = [max(map(len, column)) + 2 for column in columns]
    layout, start, end = "l" * len(header), "", r" \\"
    if sum(widths) > _LINE_CHARACTERS:
        # A column gets room for its longest word, and a share of the rest by its longest cell.
        words = [max(map(len, " ".join(column).split(" "))) + 3 for column in columns]
        spare = max(_LINE_CHARACTERS - sum(words), 0) / sum(min(width, 60) for width in widths)
        widths = [word + round(spare * min(width, 60)) for word, width in zip(words, widths, strict=True)]
        layout = "".join(rf"p{{\dimexpr {w / sum(widths):.3f}\linewidth - 2\tabcolsep}}" for w in widths)
        start, end = r"\raggedright ", r" \tabularnewline"
    head, *body = (" & ".join(start + escape(cell) for cell in row) + end for row in [header, *rows])
    lines = [
        r"\begin{table}\centering\small",
        rf"\caption{{{escape(caption)}}}" + (rf"\label{{{label}}}" if label else ""),
        rf"\begin{{tabular}}{{{layout}}}",
        *[r"\toprule", head, r"\midrule", *body, r"\bottomrule"],
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
