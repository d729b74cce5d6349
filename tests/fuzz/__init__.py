"""Whatever bytes reach our parsers, only our own exceptions come out, in bounded memory.

``python -m tests.fuzz`` runs the targets under atheris. It writes each input that fails to
``found/``, where the test suite replays it from then on: commit it with the fix.
"""
