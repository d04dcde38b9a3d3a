"""Text that an unescaped page would parse as markup, and checks of printed tables."""

import re
import unicodedata
from collections import Counter

MARKUP = '<b>"x"&'
SCRIPT_END = "</script><!--<script>&amp;'\\"


def read_table_rows(page, selector="table"):
    """Return the text of each cell, by row, of the tables that match `selector`."""
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(f"{selector} tr").evaluate_all(script)


def count_words(text):
    """pdftotext keeps ligatures, and writes "8 ± 3" without its spaces."""
    return Counter(unicodedata.normalize("NFKC", text).replace("±", " ± ").split())


def assert_rows_are_printed(rows, pdf_text):
    """Every word of every cell is in the PDF, and each row's numbers share a line, in order."""
    assert not count_words(" ".join([*row for row in rows])) - count_words(pdf_text)
    lines = ["".join(line.split()) for line in pdf_text.splitlines()]
    for row in rows:
        if re.fullmatch(r"[\d.+±<> -]+", row[-1]):
            expected_ending = "".join("".join(row[-2:]).split())
            assert any(expected_ending in line for line in lines), row
