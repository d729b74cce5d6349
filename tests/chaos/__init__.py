"""Numbered messages cross a cluster under faults, and a verdict says whether any was lost.

Run it with ``python -m tests.chaos``; it needs Linux, for ``/proc``. Three nsqd and two nsqlookupd
run with TLS and AUTH. Publishers and consumers are processes, with snappy, deflate or neither, that
find the nodes through lookupd and reach every server through a relay. The relays to nsqd change
their delay, jitter and rate throughout. The consumers' jobs are uneven: a few are slow, and a few
fail once. One publisher has a spool: its calls may fail only while its disk is full, and what it
spools counts as confirmed.

The run is a series of episodes. Each has three faults at once (of lookupd, of nsqd or the network,
and of a consumer), then ends them and times the recovery. A backlog that is then worked off slowly
fails the run. The seed determines the faults, their targets and their lengths; which messages each
one hits is up to the scheduler.

nsqd 1.3.0 can lose messages by itself, in two ways that are kept out of the verdict:

* Killed, it loses its memory queues and what is in flight, although it has confirmed them. So
  before a kill, the run waits until all that is confirmed has been handled. What is confirmed from
  then until the recovery is counted separately. Delivery must still resume on every connection.
* On SIGTERM it closes its connections and saves its queues, but does not wait for the goroutines
  that served them. A message that one of those has taken from the queue and not yet marked as in
  flight, or taken out of flight for a REQ or a TOUCH, is in neither place and is not saved. So
  the node's relay drops every connection first, and SIGTERM follows once nsqd has let go of its
  consumers. Clients see what they would have: connections that end with no notice, in mid-traffic.

A second part leaves the cluster alone, and breaks handlers and worker processes: see
``workers_run``.
"""
