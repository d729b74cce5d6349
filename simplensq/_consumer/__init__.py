"""Subscriptions: reading messages from nsqd, and sending FIN, REQ and TOUCH back.

One I/O thread for each client owns every socket and nearly all state. The user's threads touch no
socket, so a loop body may take any time, and Ctrl-C cannot leave a stream half read.

The path of a message takes no lock, unless there is a ``rate`` or it is skipped. Each of its steps
is one operation on a built-in container or one assignment, so it is atomic with or without the GIL.

1. A reader pops a message from ``Buffer.messages``. The I/O thread takes messages back by popping
   too, so each message has one owner. Only the I/O thread adds to it.
2. The reader stores the message in ``Held.messages``, and yields it.
3. ``finish`` or ``requeue`` deletes it from ``Held.messages``, as the I/O thread does if it
   expires. Only one thread's ``del`` succeeds, and that thread has the right to deal with it.
4. That thread appends to ``Acks.finished`` or ``Acks.others``. Only the I/O thread removes from
   them, and only from the front.
5. A reader that runs out of messages stores a new ``Wait`` in ``Reader.wait``, and looks at the
   buffer once more. The I/O thread fills the buffer first, and looks for waits afterwards.

``docs/architecture.rst`` shows a delivery's states, who writes each other field that threads share,
and which of those ``IOLoop.lock`` guards.
"""
