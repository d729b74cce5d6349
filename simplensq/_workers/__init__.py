"""Calling a handler for each message of a subscription, on threads or in processes.

``run`` has one call of ``Subscription.run``, and ``calls`` decides what becomes of a message when
its handler ends. With processes, each has a thread in the parent (``pool``), which talks through a
``pipe`` to the code in ``child``. ``process`` starts, watches and kills it.
"""
