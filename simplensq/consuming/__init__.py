"""Subscriptions.

Each has one thread, the *pump*, which owns its sockets and all that is known about them. The
user's threads never touch either. They meet the pump in three places, each built from
operations that are atomic in Python (``append``, ``pop``, setting an attribute):

* ``inbox``: messages on their way to the loop;
* ``answers``: finishes, requeues and touches on their way back;
* ``mailbox``: a wake-up socket, with calls for the pump to make.

So no lock guards a connection, the loop body may take any time, and an interrupt or a signal
handler in a user's thread cannot leave a stream half read or half written.
"""
