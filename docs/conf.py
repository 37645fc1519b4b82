"""Sphinx's settings."""

import refimpl

project = "refimpl"
release = refimpl.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_enable_extensions = ["colon_fence", "dollarmath"]
autodoc_member_order = "bysource"
