"""One module for each command. Its docstring and its ``EXAMPLES`` are its ``--help``."""
