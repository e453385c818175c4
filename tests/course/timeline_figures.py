"""Makes the lessons' timelines in docs/figures again, each as a page and as a picture of it.

    python -m tests.course.timeline_figures

It needs selenium, and chromium and chromedriver on the PATH.
"""

import base64
import gzip
import hashlib
import io
import json
import re

from PIL import Image, PngImagePlugin

from tests import tiny
from tests.course.browsing import chromium, find, resize, wait_for

PROGRAM = tiny.ROOT / "docs/examples/timeline.py"
FIGURES = tiny.ROOT / "docs/figures"
PICTURED = {"batching": "#step=8", "scheduling": "#step=7"}  # by scene
WIDTH = 980
SCALE = 1.5  # pixels of a picture for each of the page's
README_PICTURE = FIGURES / "timeline-readme.png"  # the upper part of the scene "scheduling"
README_WIDTH = 780
PACKED = re.compile(r'(?s)(?<=<script id="run" type="text/plain">).*?(?=</script>)')


def run_in(page):
    packed = PACKED.search(page.read_text("utf-8"))[0]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def fingerprint(page):
    """Of what the page says. Its bytes also depend on the version of zlib."""
    contents = [PACKED.sub("", page.read_text("utf-8")), run_in(page)]
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def wait_until_drawn(browser):
    wait_for(browser, "return document.getElementById('title')?.textContent")


def visit(browser, page, ending="", width=1200):
    browser.get("about:blank")  # or a new ending alone would not load the page again
    resize(browser, width, 1200)
    browser.get(page.as_uri() + ending)
    wait_until_drawn(browser)


def photograph(browser, width, scale=1):
    """The whole page, from top to bottom."""
    height = browser.execute_script("return document.body.offsetHeight")
    resize(browser, width, height + 1, scale)
    return Image.open(io.BytesIO(browser.get_screenshot_as_png()))


def save_picture(browser, width, page, path):
    source = PngImagePlugin.PngInfo()
    source.add_text("page", fingerprint(page))  # so that a test can tell if it is stale
    picture = photograph(browser, width, SCALE).convert("RGB")
    picture = picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    picture.save(path, pnginfo=source, optimize=True)


def main():
    with chromium() as browser:
        for scene, ending in PICTURED.items():
            page = FIGURES / f"timeline-{scene}.html"
            tiny.python(PROGRAM, "--scene", scene, "--out", page)
            visit(browser, page, ending, WIDTH)
            save_picture(browser, WIDTH, page, page.with_suffix(".png"))

        page = FIGURES / "timeline-scheduling.html"
        visit(browser, page, PICTURED["scheduling"], README_WIDTH)
        for part in "header", "#batches", "footer":
            browser.execute_script("arguments[0].hidden = true", find(browser, part))
        save_picture(browser, README_WIDTH, page, README_PICTURE)


if __name__ == "__main__":
    main()
