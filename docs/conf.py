"""The manual as a site: `sphinx-build -W -c docs . build/site`, with the `docs` extra."""

project = html_title = "jaxq"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.typer"]
html_theme, html_show_copyright = "furo", False

# The pages keep their places in the checkout, so that one link works in both.
include_patterns = ["README.md", "CHANGELOG.md", "benchmarks/README.md", "docs/*.md", "docs/*.rst"]
root_doc = "docs/index"
myst_heading_anchors = 3
smartquotes = False  # or an option's two hyphens would become a dash

default_role = "code"  # as backticks are in Markdown
add_module_names = False
autodoc_typehints, autodoc_member_order, autodoc_preserve_defaults = "none", "bysource", True
napoleon_use_ivar = True
