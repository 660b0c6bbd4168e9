"""Writes docs/rules.md from the rules' source. A test fails while that page is out of date."""

from pathlib import Path

from dpfix.report.explain import render_page
from dpfix.transforms import all_rules

PAGE = Path(__file__).resolve().parents[1] / "docs" / "rules.md"

if __name__ == "__main__":
    PAGE.write_text(render_page(all_rules().values()), encoding="utf-8", newline="\n")
