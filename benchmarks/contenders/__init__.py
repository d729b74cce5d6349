"""The code that is timed: one module per library, each run in that library's own environment.

A module has one function per kind of work, taking a `Job` and a `Meter`:

``consume``
    Pass each body to the meter's handler and finish the message, until the process is ended.
``publish``
    Publish one message at a time, waiting for each OK.
``publish_lists``
    Publish lists of 1000, waiting for each OK.

Imports come before the clock starts and connecting comes after, for every contender alike.
"""
