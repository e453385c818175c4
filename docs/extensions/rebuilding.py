"""Makes a second build into a folder read every page again.

Sphinx would read only those whose own text has changed. But a page also depends on the source
that it links to, on the glossary, and on the other pages' titles, which are in its menu.
"""

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment


def every_page(app: Sphinx, env: BuildEnvironment, *known_changes: set[str]) -> set[str]:
    return env.found_docs


def setup(app: Sphinx) -> None:
    app.connect("env-get-outdated", every_page)
