"""Make the lessons' notebooks stand alone.

sphinx-gallery turns a lesson's prose into Markdown, but leaves alone the Sphinx markup that the
lessons use: included source, admonitions, folded solutions and links. This translates those first.
"""

import re
import textwrap
from pathlib import Path

from sphinx.pycode import ModuleAnalyzer
from sphinx_gallery import notebook

DOCS = Path(__file__).parents[1]
INCLUDE = re.compile(r"^\.\. literalinclude:: /(.+)\n +:pyobject: (.+)$", re.MULTILINE)
ADMONITION = re.compile(r"^\.\. admonition:: (.+)((?:\n +:.+)*)((?:\n+ +.+)*)", re.MULTILINE)
LINK = re.compile(r":doc:`([^`<]+?)\s*<[^`>]+>`")


def include(match):
    path, name = DOCS / match[1], match[2]
    text = path.read_text()
    analyzer = ModuleAnalyzer.for_string(text, "")
    _, first, last = analyzer.find_tags()[name]
    source = textwrap.dedent("\n".join(text.splitlines()[first - 1 : last]))
    return f"```python\n{source}\n```"


def admonition(match):
    title, body = match[1], textwrap.dedent(match[3]).strip()
    if ":collapsible:" in match[2]:
        return f"<details><summary><b>{title}</b></summary>\n\n{body}\n\n</details>"
    return textwrap.indent(f"**{title}**\n\n{body}", "> ", lambda line: True)


def setup(app):
    rst2md = notebook.rst2md

    def to_markdown(text, *arguments):
        text = LINK.sub(r"*\1*", ADMONITION.sub(admonition, text))
        return INCLUDE.sub(include, rst2md(text, *arguments))

    notebook.rst2md = to_markdown  # sphinx-gallery has no hook for this.
    return {"parallel_read_safe": True}
