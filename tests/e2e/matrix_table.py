"""A pytest plug-in that ends `./dev matrix` with a table: a row for each test, a column for each back end."""

import re

from backends import PAIRS

# The worst outcome of a test's setup, call and teardown counts, and comes last here.
MARKS = {"passed": "ok", "skipped": "-", "failed": "FAIL", "error": "FAIL"}


def split_id(node_id: str) -> tuple[str, str]:
    """Turns `dir/test_a.py::test_b[nccl-2.8-x]` into `a: b[x]` and `nccl-2.8`."""
    pair = next(pair for pair in PAIRS if re.search(rf"[\[-]{re.escape(pair)}[\]-]", node_id))
    name = re.sub(r"^.*?test_(\w+)\.py::test_", r"\1: ", node_id)
    return name.replace(f"[{pair}]", "").replace(f"[{pair}-", "[").replace(f"-{pair}", ""), pair


def pytest_terminal_summary(terminalreporter) -> None:
    rows: dict[str, dict[str, str]] = {}
    for outcome, mark in MARKS.items():
        for report in terminalreporter.stats.get(outcome, []):
            if "backend" in report.keywords:
                name, pair = split_id(report.nodeid)
                rows.setdefault(name, {})[pair] = mark

    def total(pair: str) -> str:
        marks = [row[pair] for row in rows.values() if row.get(pair, "-") != "-"]
        return f"{marks.count('ok')}/{len(marks)}"

    def write(cells: list[str], name: str) -> None:
        terminalreporter.write_line("".join(cell.ljust(11) for cell in cells) + name)

    terminalreporter.section("matrix; a dash is a test that the release or back end skips")
    write(PAIRS, "")
    for name, row in sorted(rows.items()):
        write([row.get(pair, "-") for pair in PAIRS], name)
    write([total(pair) for pair in PAIRS], "passed")
