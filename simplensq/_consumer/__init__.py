"""Subscriptions: reading messages from nsqd, and sending FIN, REQ and TOUCH back.

One I/O thread for each client owns every socket and nearly all state. The user's threads touch
neither, so a loop body may take any time, and Ctrl-C cannot leave a stream half read.

State that both kinds of thread change is guarded by one lock, ``IOLoop.lock``. The exception is
the path of each message, which takes no lock. These are all of its steps. Each is one operation
on a built-in container or one assignment, so it is atomic with or without the GIL.

1. A reader pops a message from ``Buffer.messages``. The I/O thread takes messages back by popping
   too, so each message has one owner.
2. The reader stores the message in ``Held.messages``, and yields it.
3. ``finish`` or ``requeue`` deletes it from ``Held.messages``. Only one thread's ``del`` succeeds,
   and that thread has the right to acknowledge it.
4. That thread appends to ``Acks.finished`` or ``Acks.others``. Only the I/O thread removes from
   them, and only from the front.
5. A reader that runs out of messages stores a new ``Wait`` in ``Reader.wait``, and looks at the
   buffer once more. The I/O thread fills the buffer first, and looks for waits afterwards.

A subscription with a ``rate`` takes the lock for step 1.

Besides these, each thread has flags and counts that it alone writes and that others only read.
``docs/architecture.rst`` follows one message through the modules.
"""
