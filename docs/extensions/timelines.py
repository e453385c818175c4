"""Turns a picture that links to a timeline into the timeline itself, in a frame."""

import html
import re

from sphinx.application import Sphinx

PICTURE = re.compile(r"\[!\[(?P<text>[^\]]*)\]\([^)]+\)\]\([./]*figures/(?P<page>[\w-]+)\.html\)")


def frame_timelines(app: Sphinx, name: str, source: list[str]) -> None:
    def to_frame(picture: re.Match[str]) -> str:
        address = app.builder.get_relative_uri(name, picture["page"])
        title = html.escape(picture["text"])
        # timelines.js makes the frame grow with its page. No scroll bar flashes up meanwhile.
        return f'<iframe class="timeline" src="{address}" title="{title}" scrolling="no"></iframe>'

    source[0] = PICTURE.sub(to_frame, source[0])


def setup(app: Sphinx) -> None:
    app.connect("source-read", frame_timelines)
