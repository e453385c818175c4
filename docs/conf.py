"""Sphinx's settings. `python -m sphinx -W docs FOLDER` builds these pages into a site."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "extensions"))
sys.path.append(str(Path(__file__).parent / "examples"))  # for stagekit, which knows the course

project = "nanoserve"
extensions = [
    "myst_parser",
    "course_order",
    "timelines",
    "source_pages",
    "search_terms",
    "rebuilding",
]
source_suffix = {".md": "markdown"}
myst_heading_anchors = 3  # so that a link to page.md#a-heading works as it does in the repository

html_theme = "furo"
html_title = "nanoserve"
html_show_copyright = False
html_copy_source = False
html_show_search_summary = False  # a browser refuses to fetch the pages for it from a disk
html_static_path = ["extensions/site.css", "extensions/spoilers.js", "extensions/timelines.js"]
html_css_files = ["site.css"]
html_js_files = ["spoilers.js", "timelines.js"]
html_extra_path = ["figures/timeline-batching.html", "figures/timeline-scheduling.html"]
