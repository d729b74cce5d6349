from simplensq import __version__

project = "simplensq"
release = __version__
copyright = "The simplensq contributors"

extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "signature"
maximum_signature_line_length = 88
html_theme_options = {"page_width": "1100px"}
