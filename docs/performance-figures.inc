.. Written by `python -m benchmarks.render`.

:Hardware: 2 cores (AMD EPYC, x86_64), 24 GiB
:System: Linux 7.3.0-fc-v793
:Python: 3.13.16
:Server: nsqd v1.3.0 (built w/go1.26.3)
:simplensq: 0.1.0
:Peers: nsq-py 0.1.12, asyncnsq 2.0.1, ansq 0.3.0, pynsq 0.9.1, gnsq 1.0.2
:Rounds: 3

.. rubric:: Goals

========================================================  ======  ========  =======
Goal                                                      Target  Measured  Verdict
========================================================  ======  ========  =======
Drain: rate / bare                                        ≥ 0.9   0.782     missed
Drain: rate / asyncnsq                                    ≥ 3     6.29      met
Drain: CPU / nsq-py                                       ≤ 0.45  0.577     missed
Drain over TLS: rate / best peer                          ≥ 2     6.39      met
Drain over TLS: rate / bare                               ≥ 0.8   0.725     missed
Drain over snappy: rate / best peer                       ≥ 2     5.78      met
Drain over snappy: rate / bare                            ≥ 0.8   0.743     missed
Drain over deflate: rate / best peer                      ≥ 2     1.79      missed
Drain over deflate: rate / bare                           ≥ 0.8   1.28      met
Drain 3 nodes: rate / bare                                ≥ 0.7   0.547     missed
Drain 20 nodes: rate / bare                               ≥ 0.6   0.654     met
Drain 1 MiB bodies: rate / bare                           ≥ 0.85  0.846     missed
Drain beside busy threads: rate / best peer, worst round  ≥ 2     0.91      missed
Steady 100/s: CPU / pynsq                                 ≤ 3     4.89      missed
Steady 100/s: p50 / pynsq                                 ≤ 0.01  0.00259   met
Steady 100/s: CPU, 3 nodes / 1                            ≤ 2     0.936     met
Steady 100/s: CPU, 20 nodes / 1                           ≤ 2     1.08      met
Steady 1,000/s: CPU / pynsq                               ≤ 1.2   1.79      missed
Steady 1,000/s: p50 / pynsq                               ≤ 0.05  0.032     met
Steady 1,000/s: CPU, 3 nodes / 1                          ≤ 2     1.02      met
Steady 1,000/s: CPU, 20 nodes / 1                         ≤ 2     2.87      missed
Steady 3,000/s: CPU / pynsq                               ≤ 0.5   0.611     missed
Steady 3,000/s: p50 / pynsq                               ≤ 0.15  0.145     met
Steady 3,000/s: CPU, 3 nodes / 1                          ≤ 2     1.33      met
Steady 3,000/s: CPU, 20 nodes / 1                         ≤ 2     3.4       missed
Steady 10,000/s: CPU / nsq-py                             ≤ 1.2   1.85      missed
Steady 10,000/s: p50 / nsq-py                             ≤ 0.6   0.561     met
Steady 10,000/s: CPU, 3 nodes / 1                         ≤ 2     1.07      met
Steady 10,000/s: CPU, 20 nodes / 1                        ≤ 2     2.79      missed
Steady 30,000/s: CPU / nsq-py                             ≤ 0.8   1.11      missed
Steady 30,000/s: CPU, 3 nodes / 1                         ≤ 2     0.931     met
Steady 30,000/s: CPU, 20 nodes / 1                        ≤ 2     1.47      met
Steady 100/s: p99 / pynsq                                 ≤ 0.05  0.00263   met
Burst of slow jobs for a fleet: time / ideal              ≤ 1.1   1.02      met
publish: rate / asyncnsq                                  ≥ 1.3   1.18      missed
publish_many, lists: rate / asyncnsq                      ≥ 1.15  1.37      met
publish_many, generator: rate / asyncnsq                  ≥ 1.15  1.73      met
publish: CPU / bare                                       ≤ 1.15  0.998     met
publish_many: CPU / bare                                  ≤ 1.25  1.29      missed
pipeline: rate / best peer's confirmed publish            ≥ 10    55.9      met
Publishing once, library: time / best peer                ≤ 0.45  0.453     missed
Publishing once, with a spool: time / best peer           ≤ 0.45  0.455     missed
Publishing once, command: time / best peer                ≤ 0.5   0.506     missed
publish with a spool and healthy nodes: rate / without    ≥ 0.95  1.05      met
publish_many into a spool: rate / publish_many            ≥ 0.15  0.238     met
Flush: rate / publish_many                                ≥ 0.15  0.417     met
Spool's peak memory: 10⁶ / 10⁵ messages                   ≤ 1.2   1.01      met
batches(1000): rate / plain loop                          ≥ 0.7   0.866     met
run(): rate / plain loop                                  ≥ 0.7   0.894     met
run(workers=4): rate / plain loop                         ≥ 0.7   0.966     met
simplensq sub: rate / plain loop                          ≥ 0.7   0.928     met
simplensq pub: rate / to_nsq                              ≥ 20    61.9      met
simplensq sub: rate / nsq_tail                            ≥ 5     8.97      met
Bus.request: time / two bare publishes                    ≤ 5     5.1       missed
Bus with 100 subjects: rate / one subject                 ≥ 0.7   0.848     met
Bus with 100 subjects: threads                            ≤ 8     2         met
Idle subscription: percent of a core                      ≤ 0.5   0.0604    met
1,000 idle subscriptions: percent of a core               ≤ 2     0.52      met
1,000 idle subscriptions: threads                         ≤ 4     2         met
1,000 idle subscriptions: MiB more than one               ≤ 40    22.2      met
CPU per message: 10⁶ / 10⁵ messages                       ≤ 1.2   0.828     met
CPU per message: 20 nodes / 1                             ≤ 1.5   1.18      met
CPU per byte: 1 MiB / 16 KiB                              ≤ 1.2   0.575     met
Peak memory: 10⁷ / 10⁶ messages                           ≤ 1.2   1.01      met
========================================================  ======  ========  =======

.. rubric:: Drain a backlog (``drain``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  697,000  0.835       1.29         22.2      740,000
bare       891,000  0.285       1.41         18.4      890,000
nsq-py     614,000  1.45        1.39         29.6      610,000
asyncnsq   111,000  7.34        6.4          31.6      110,000
ansq       100,000  8.46        6.14         40.8      92,000
pynsq      60,100   14.1        11.4         29.5      56,000
gnsq       50,800   19.6        1.73         34        47,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain over TLS (``tls``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  620,000  0.949       1.43         32.3      620,000
bare       856,000  0.406       1.27         22.3      860,000
asyncnsq   97,000   8.4         7.3          35.9      98,000
pynsq      43,600   21.2        11.4         33.5      38,000
gnsq       47,800   20.8        1.68         36.4      48,000
=========  =======  ==========  ===========  ========  ========

- nsq-py is unable: ``AttributeError: module 'ssl' has no attribute 'wrap_socket'``
- ansq is unable: ``NotImplementedError: Upgrade to TLSv1 not implemented yet``

.. rubric:: Drain over snappy (``snappy``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  577,000  1.02        1.54         25.6      590,000
bare       777,000  0.447       1.59         21.6      780,000
asyncnsq   99,900   8.37        8.12         32        100,000
gnsq       40,600   22.7        13.4         34.4      43,000
=========  =======  ==========  ===========  ========  ========

- nsq-py is unable: ``nsq.exceptions.UnsupportedException: Option snappy is not supported``
- ansq is unable: ``NotImplementedError: Upgrade to snappy not implemented yet``
- pynsq is unable: ``[127.0.0.1:41275:bench14:bench] ERROR: IntegrityError('failed to unpack size')``

.. rubric:: Drain over deflate (``deflate``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  143,000  2.93        6.95         20.1      140,000
bare       112,000  2.26        7.94         19        110,000
asyncnsq   80,100   10.1        12.3         32.2      78,000
gnsq       38,700   24.8        21.4         34.2      39,000
=========  =======  ==========  ===========  ========  ========

- nsq-py is unable: ``nsq.exceptions.UnsupportedException: Option deflate is not supported``
- ansq is unable: ``NotImplementedError: Upgrade to deflate not implemented yet``
- pynsq is unable: ``tornado.iostream.StreamClosedError: Stream is closed``

.. rubric:: A steady 100 messages/s (``steady-100``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  0.314   0.654   213         18.5      200
bare       0.147   0.382   53.2        18.4      200
pynsq      121     249     43.5        29.4      200
nsq-py     122     247     22.9        29.5      200
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 100 messages/s over 3 nodes (``steady-100x3``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  0.297   0.79    199         18.8      200
nsq-py     139     249     28.3        29.5      200
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 100 messages/s over 20 nodes (``steady-100x20``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  0.381   0.739   230         18.7      200
nsq-py     79.3    247     121         29.7      200
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 1,000 messages/s (``steady-1000``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  1.08    6.54    45.1        18.7      2,000
bare       0.076   0.191   21.5        18.5      2,000
pynsq      33.6    80.6    25.2        29.6      2,000
nsq-py     32.4    77.4    5.18        29.5      2,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 1,000 messages/s over 3 nodes (``steady-1000x3``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  3.11    16.9    46          18.8      2,000
nsq-py     82.5    226     6.1         29.7      2,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 1,000 messages/s over 20 nodes (``steady-1000x20``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  0.295   21.7    130         18.8      2,000
nsq-py     127     248     12          29.8      2,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 3,000 messages/s (``steady-3000``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  1.76    5.63    12.5        19        6,000
bare       0.0744  0.262   20.5        18.5      6,000
pynsq      12.1    26.2    20.4        29.7      6,000
nsq-py     11.6    28.4    3.05        29.9      6,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 3,000 messages/s over 3 nodes (``steady-3000x3``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  4.85    16.2    16.7        19.1      6,000
nsq-py     32.1    78.4    4.53        29.9      6,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 3,000 messages/s over 20 nodes (``steady-3000x20``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  9.39    25.2    42.4        19.2      6,000
nsq-py     127     248     6.04        30.1      6,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 10,000 messages/s (``steady-10000``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  2.08    5.09    5.08        19.7      20,000
bare       0.0961  0.25    19.1        19.2      20,000
pynsq      4.29    8.17    19.7        30.5      20,000
nsq-py     3.7     8.17    2.75        30.6      20,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 10,000 messages/s over 3 nodes (``steady-10000x3``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  6.01    15.2    5.44        19.9      20,000
nsq-py     10.6    24.6    3.38        30.4      20,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 10,000 messages/s over 20 nodes (``steady-10000x20``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  12.8    25.7    14.2        19.8      20,000
nsq-py     62.9    154     5.08        30.9      20,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 30,000 messages/s (``steady-30000``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  2.53    5.32    2.95        22.5      60,000
bare       0.184   3.4     9.28        21.5      60,000
pynsq      2.1     11.1    17.5        32.9      60,000
nsq-py     1.37    2.8     2.65        32.8      60,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 30,000 messages/s over 3 nodes (``steady-30000x3``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  7.12    18.2    2.74        22.7      60,000
nsq-py     3.79    8.33    2.88        32.9      60,000
=========  ======  ======  ==========  ========  ========

.. rubric:: A steady 30,000 messages/s over 20 nodes (``steady-30000x20``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  13.8    26.4    4.32        22.7      60,000
nsq-py     22.4    54      4.51        33.3      60,000
=========  ======  ======  ==========  ========  ========

.. rubric:: Drain beside 4 busy threads, for the first 5 s (``busy``)

=========  =====  ========
Client     msg/s  Messages
=========  =====  ========
simplensq  3,780  18,900
bare       7,750  38,800
nsq-py     163    814
asyncnsq   4,160  20,800
ansq       3,050  15,200
pynsq      11.6   58
gnsq       0      0
=========  =====  ========

.. rubric:: 16 jobs of 1.5 s in a burst on 3 nodes, for 8 idle processes (``fleet``)

=========  ============  ========
Client     Time / ideal  Messages
=========  ============  ========
simplensq  1.02          16
=========  ============  ========

.. rubric:: Confirmed publish, and the pipeline (``publish``)

====================  =========  ==========  ===========  ========  =========
Client                msg/s      CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
====================  =========  ==========  ===========  ========  =========
simplensq:pipeline    1,430,000  0.608       0.435        19        1,000,000
simplensq:with_spool  31,700     14.9        19.9         17.7      32,000
simplensq             30,100     15.4        21.8         17.7      30,000
bare                  23,000     15.4        27.2         18.7      22,000
nsq-py                20,500     24.4        26.6         29.8      20,000
asyncnsq              25,600     18.9        23.3         31.2      26,000
ansq                  21,200     23.2        25.6         40        19,000
pynsq                 16,900     36.1        26.8         29.4      17,000
gnsq                  14,100     40.7        30.2         33.7      14,000
====================  =========  ==========  ===========  ========  =========

.. rubric:: Publish lists of 1000, and one generator (``publish-many``)

===================  =========  ==========  ===========  ========  =========
Client               msg/s      CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
===================  =========  ==========  ===========  ========  =========
simplensq:generator  2,650,000  0.21        0.399        18.6      1,000,000
simplensq            2,090,000  0.236       0.392        17.8      1,000,000
bare                 2,240,000  0.183       0.351        18.9      1,000,000
nsq-py               1,700,000  0.349       0.336        30.4      1,000,000
asyncnsq             1,530,000  0.417       0.334        32        1,000,000
ansq                 1,600,000  0.334       0.378        40.6      1,000,000
pynsq                177,000    5.38        0.316        30        180,000
gnsq                 1,400,000  0.463       0.374        34.3      1,000,000
===================  =========  ==========  ===========  ========  =========

.. rubric:: Publish lists of 1000 into a spool, and flush one, against publishing them (``spool``)

=====================  =========  ==========  ===========  ========  =========
Client                 msg/s      CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=====================  =========  ==========  ===========  ========  =========
simplensq              2,050,000  0.245       0.394        17.9      1,000,000
simplensq:into_spool   487,000    1.52        0.485        26.8      490,000
simplensq:flush_spool  854,000    0.862       0.446        29.8      850,000
=====================  =========  ==========  ===========  ========  =========

.. rubric:: Spool and flush 100,000 messages (``spool-1e5``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  625,000  1.07        0.717        29.7      100,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Spool and flush 1,000,000 messages (``spool-1e6``)

=========  =======  ==========  ===========  ========  =========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  =========
simplensq  780,000  0.885       0.53         30.1      1,000,000
=========  =======  ==========  ===========  ========  =========

.. rubric:: Whole process publishing once (``once``)

=================  ====  ==========  ========
Client             ms    CPU µs/msg  Messages
=================  ====  ==========  ========
simplensq          35.5  34,600      5
simplensq:spool    35.7  34,800      5
simplensq:lookupd  107   105,000     5
simplensq:pub      39.7  38,900      5
bare               18.7  18,000      5
ansq               144   143,000     5
asyncnsq           82.2  81,600      5
gnsq               103   102,000     5
nsq-py             95.2  94,400      5
pynsq              78.4  77,400      5
=================  ====  ==========  ========

.. rubric:: batches(1000), run() and run(workers=4) against the plain loop (``workers``)

=================  =======  ==========  ===========  ========  ========
Client             msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=================  =======  ==========  ===========  ========  ========
simplensq          787,000  0.817       1.2          22        790,000
simplensq:batches  681,000  0.925       1.27         23.4      680,000
simplensq:run      704,000  0.928       1.22         22.2      620,000
simplensq:run4     760,000  1.01        1.21         22.6      760,000
=================  =======  ==========  ===========  ========  ========

.. rubric:: Command line: publish lines (``pub``)

=============  =========  ==========  ===========  =========
Client         msg/s      CPU µs/msg  nsqd µs/msg  Messages
=============  =========  ==========  ===========  =========
simplensq:pub  1,350,000  0.455       0.482        1,000,000
to_nsq         21,900     30.9        23.9         67,000
=============  =========  ==========  ===========  =========

.. rubric:: Command line: print lines (``sub``)

=============  =======  ==========  ===========  ========  =========
Client         msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=============  =======  ==========  ===========  ========  =========
simplensq      693,000  0.847       1.29         22.3      1,000,000
simplensq:sub  643,000  1.11        1.32                   1,000,000
nsq_tail       71,700   11.7        8.88                   220,000
=============  =======  ==========  ===========  ========  =========

.. rubric:: Bus.request against two bare confirmed publishes (``request``)

=========  ======  ==========  ===========  ========  ========
Client     msg/s   CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  ======  ==========  ===========  ========  ========
simplensq  2,460   142         205          19        2,300
bare       12,600  29.5        50.5         18.7      13,000
=========  ======  ==========  ===========  ========  ========

.. rubric:: Bus.process on one subject (``bus-1``)

=========  =======  =======  ==========  ===========  ========  ========
Client     msg/s    Threads  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  =======  ==========  ===========  ========  ========
simplensq  376,000  2        2.28        1.25         22        500,000
=========  =======  =======  ==========  ===========  ========  ========

.. rubric:: Bus.process on 100 subjects (``bus-100``)

=========  =======  =======  ==========  ===========  ========  ========
Client     msg/s    Threads  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  =======  ==========  ===========  ========  ========
simplensq  319,000  2        2.86        1.3          48.9      500,000
=========  =======  =======  ==========  ===========  ========  ========

.. rubric:: Idle subscription (``idle``)

=========  ===========  =======  ========  ========
Client     % of a core  Threads  Peak MiB  Messages
=========  ===========  =======  ========  ========
simplensq  0.0604       2        18.5      1
=========  ===========  =======  ========  ========

.. rubric:: 1,000 idle subscriptions (``idle-1000``)

=========  ===========  =======  ========  ========
Client     % of a core  Threads  Peak MiB  Messages
=========  ===========  =======  ========  ========
simplensq  0.52         2        40.8      1
=========  ===========  =======  ========  ========

.. rubric:: Drain 100,000 messages (``drain-1e5``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  486,000  1.19        1.82         21.7      100,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 1,000,000 messages (``drain-1e6``)

=========  =======  ==========  ===========  ========  =========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  =========
simplensq  649,000  0.986       1.48         22        1,000,000
=========  =======  ==========  ===========  ========  =========

.. rubric:: 10,000,000 messages from a concurrent publisher (``stream-1e7``)

=========  =======  ==========  ===========  ========  ==========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ==========
simplensq  586,000  0.892       1.84         22.3      10,000,000
=========  =======  ==========  ===========  ========  ==========

.. rubric:: Drain 20 B bodies (``size-20``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  637,000  0.826       1.38         20.8      410,000
bare       976,000  0.22        1.26         18.6      680,000
nsq-py     794,000  1.14        1.22         29.6      480,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 16 KiB bodies (``size-16k``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  104,000  8.61        8.27         30.2      33,000
bare       136,000  3.72        8.05         18.4      33,000
nsq-py     32,600   30.4        8.22         29.6      23,000
asyncnsq   34,300   26.7        13.8         31.4      25,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 1 MiB bodies (``size-1m``)

=========  =====  ==========  ===========  ========  ========
Client     msg/s  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =====  ==========  ===========  ========  ========
simplensq  2,940  317         281          32.5      510
bare       3,470  134         280          20.4      510
nsq-py     213    4,680       243          38.5      150
asyncnsq   555    1,780       261          34.7      390
=========  =====  ==========  ===========  ========  ========

.. rubric:: Drain bodies of 20 B to 1 MiB (``size-mixed``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  410,000  1.9         1.95         26.6      280,000
bare       673,000  0.52        1.59         20.5      360,000
nsq-py     96,600   10.2        1.98         34.6      64,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 3 nodes, backlog even (``nodes-3``)

=========  =========  ==========  ===========  ========  ========
Client     msg/s      CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =========  ==========  ===========  ========  ========
simplensq  761,000    0.839       1.28         21        520,000
bare       1,390,000  0.233       1.15         18.7      960,000
nsq-py     601,000    1.45        1.52         29.7      420,000
=========  =========  ==========  ===========  ========  ========

.. rubric:: Drain 3 nodes, backlog on one (``nodes-3-one``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  663,000  0.904       1.34         22.3      460,000
bare       914,000  0.288       1.38         18.4      640,000
nsq-py     527,000  1.69        1.66         29.6      370,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 20 nodes, backlog even (``nodes-20``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  573,000  0.983       1.79         21        350,000
bare       876,000  0.278       1.91         21        600,000
nsq-py     293,000  1.92        4.05         29.8      200,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 20 nodes, backlog on one (``nodes-20-one``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  671,000  0.9         1.38         22.3      470,000
bare       912,000  0.275       1.35         18.5      640,000
nsq-py     161,000  5.15        3.64         29.7      110,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain with a 1 ms loop body (``body-1ms``)

=========  =====  ==========  ===========  ========  ========
Client     msg/s  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =====  ==========  ===========  ========  ========
simplensq  899    54.1        22.7         18.6      500
bare       927    19.8        7.52         18.5      500
nsq-py     920    28          14.8         29.5      500
=========  =====  ==========  ===========  ========  ========

.. rubric:: Drain with a 100 ms loop body (``body-100ms``)

=========  =====  ==========  ===========  ========  ========
Client     msg/s  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =====  ==========  ===========  ========  ========
simplensq  9.86   1,420       1,430        18.6      5
bare       9.94   355         548          18.4      5
nsq-py     9.94   402         707          29.7      5
=========  =====  ==========  ===========  ========  ========

.. rubric:: Latency in 10 bursts of 100 a second (``bursts``)

=========  ======  ======  ==========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ========  ========
simplensq  1.33    9.93    14.6        18.7      2,000
bare       1.52    2.92    10.7        18.4      2,000
pynsq      2.48    102     23          29.5      2,000
=========  ======  ======  ==========  ========  ========

.. rubric:: Drain over a 20 ms round trip (``far-drain``)

=========  =======  ==========  ===========  =========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  RDY/msg    Peak MiB  Messages
=========  =======  ==========  ===========  =========  ========  ========
simplensq  71,900   1.37        2.16         0.000587   20        61,000
bare       114,000  0.357       1.94         0.0000091  18.4      110,000
nsq-py     71,400   1.69        1.92         0.000548   29.6      69,000
=========  =======  ==========  ===========  =========  ========  ========

.. rubric:: Latency at 100 messages/s, 20 ms round trip (``far-100``)

=========  ======  ======  ==========  =======  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  RDY/msg  Peak MiB  Messages
=========  ======  ======  ==========  =======  ========  ========
simplensq  23      36.1    155         0.444    18.7      200
bare       10.3    10.6    60.2        0.00444  18.4      200
pynsq      146     260     39.4        0.00889  29.5      200
=========  ======  ======  ==========  =======  ========  ========
