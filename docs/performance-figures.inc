.. Written by `python -m benchmarks.render`.

:Hardware: 2 cores (AMD EPYC, x86_64), 24 GiB
:System: Linux 7.3.0-fc-v793
:Python: 3.13.16
:Server: nsqd v1.3.0 (built w/go1.26.3)
:simplensq: 0.1.0
:Peers: nsq-py 0.1.12, asyncnsq 2.0.1, ansq 0.3.0, pynsq 0.9.1, gnsq 1.0.2
:Rounds: 3

.. rubric:: Goals

==============================================  ======  ========  =======
Goal                                            Target  Measured  Verdict
==============================================  ======  ========  =======
Drain: rate / bare                              ≥ 0.9   0.834     missed
Drain: rate / asyncnsq                          ≥ 3     8.1       met
Drain: CPU / nsq-py                             ≤ 0.5   0.501     missed
Drain over TLS: rate / best peer                ≥ 2     15        met
Drain over snappy: rate / best peer             ≥ 2     8.8       met
Drain over deflate: rate / best peer            ≥ 2     2.77      met
Latency at 100/s: p50 / pynsq                   ≤ 0.01  0.0025    met
Latency at 100/s: p99 / pynsq                   ≤ 0.05  0.00226   met
Latency at 3,000/s: p50 / pynsq                 ≤ 0.01  0.0107    missed
Latency at 3,000/s: p99 / pynsq                 ≤ 0.05  0.0112    met
publish: rate / asyncnsq                        ≥ 1.3   1.55      met
publish: CPU / asyncnsq                         ≤ 0.5   0.519     missed
publish_many, lists: rate / asyncnsq            ≥ 1.15  1.44      met
publish_many, lists: CPU / asyncnsq             ≤ 0.5   0.651     missed
publish_many, generator: rate / asyncnsq        ≥ 1.15  1.63      met
publish_many, generator: CPU / asyncnsq         ≤ 0.5   0.763     missed
pipeline: rate / best peer's confirmed publish  ≥ 10    53.5      met
Publishing once, library: time / best peer      ≤ 0.5   0.434     met
Publishing once, command: time / best peer      ≤ 0.5   0.495     met
batches(1000): rate / plain loop                ≥ 0.7   1.07      met
run(): rate / plain loop                        ≥ 0.7   1.04      met
run(workers=4): rate / plain loop               ≥ 0.7   0.904     met
simplensq sub: rate / plain loop                ≥ 0.7   0.876     met
simplensq pub: rate / to_nsq                    ≥ 20    56.3      met
simplensq sub: rate / nsq_tail                  ≥ 5     9.07      met
Bus.request: time / two bare publishes          ≤ 10    8.02      met
Idle subscription: percent of a core            ≤ 0.5   0.107     met
CPU per message: 10⁶ / 10⁵ messages             ≤ 1.2   0.963     met
CPU per message: 20 nodes / 1                   ≤ 1.5   1.55      missed
CPU per byte: 1 MiB / 16 KiB                    ≤ 1.2   0.883     met
Peak memory: 10⁷ / 10⁶ messages                 ≤ 1.2   1.01      met
==============================================  ======  ========  =======

.. rubric:: Drain a backlog (``drain``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  476,000  1.52        1.91         19.3      470,000
bare       571,000  0.53        2.12         18.6      570,000
nsq-py     316,000  3.03        1.84         29.6      320,000
asyncnsq   58,700   14.2        10.6         31.5      59,000
ansq       49,200   18.3        13.1         40.7      49,000
pynsq      25,700   36.9        24.3         29.6      26,000
gnsq       22,000   45.4        4.36         33.8      22,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain over TLS (``tls``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  459,000  1.66        1.93         27.8      450,000
bare       618,000  0.77        1.99         22        620,000
asyncnsq   30,500   26.9        25.8         35.1      33,000
pynsq      12,400   79.8        41.6         33.2      13,000
gnsq       19,100   52.2        4.65         35.6      19,000
=========  =======  ==========  ===========  ========  ========

- nsq-py is unable: ``AttributeError: module 'ssl' has no attribute 'wrap_socket'``
- ansq is unable: ``NotImplementedError: Upgrade to TLSv1 not implemented yet``

.. rubric:: Drain over snappy (``snappy``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  406,000  1.69        2.26         22.2      400,000
bare       534,000  0.769       2.22         21.6      540,000
asyncnsq   46,100   17          15.6         31.9      49,000
gnsq       19,300   51.5        8.94         34.2      19,000
=========  =======  ==========  ===========  ========  ========

- nsq-py is unable: ``nsq.exceptions.UnsupportedException: Option snappy is not supported``
- ansq is unable: ``NotImplementedError: Upgrade to snappy not implemented yet``
- pynsq is unable: ``[127.0.0.1:45671:bench13:bench] ERROR: ConnectionClosedError('Stream is closed')``

.. rubric:: Drain over deflate (``deflate``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  100,000  4.68        10.1         18.5      100,000
bare       90,600   3.22        11           19        91,000
asyncnsq   36,200   24.5        25.8         32        30,000
gnsq       11,300   71.6        52.5         33.9      11,000
=========  =======  ==========  ===========  ========  ========

- nsq-py is unable: ``nsq.exceptions.UnsupportedException: Option deflate is not supported``
- ansq is unable: ``NotImplementedError: Upgrade to deflate not implemented yet``
- pynsq is unable: ``tornado.iostream.StreamClosedError: Stream is closed``

.. rubric:: Latency at 100 messages/s (``latency-100``)

=========  ======  ======  ==========  ===========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ===========  ========  ========
simplensq  0.318   0.557   339         283          17.1      200
bare       0.179   0.287   70.7        232          18.5      200
nsq-py     124     244     32.6        167          29.5      200
asyncnsq   125     244     45.5        189          31        200
ansq       128     248     57.5        217          39.6      200
pynsq      127     247     93.4        212          29.5      200
gnsq       131     250     143         191          33.6      200
=========  ======  ======  ==========  ===========  ========  ========

.. rubric:: Latency at 3,000 messages/s (``latency-3000``)

=========  ======  ======  ==========  ===========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ===========  ========  ========
simplensq  0.144   0.264   152         132          17.4      6,000
bare       0.0719  0.108   28.3        107          18.8      6,000
nsq-py     11.9    23.5    6.57        68.2         29.9      6,000
asyncnsq   12.5    45.3    22.2        78.7         31.3      6,000
ansq       13.1    24.4    29.8        83.7         39.9      6,000
pynsq      13.4    23.5    49.4        89.6         29.9      6,000
gnsq       13.8    28.5    56.6        67.3         33.9      6,000
=========  ======  ======  ==========  ===========  ========  ========

.. rubric:: Confirmed publish, and the pipeline (``publish``)

==================  =======  ==========  ===========  ========  ========
Client              msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
==================  =======  ==========  ===========  ========  ========
simplensq:pipeline  818,000  1.1         0.781        17        820,000
simplensq           22,300   23.8        29.2         15.7      23,000
bare                25,300   17.1        30.7         18.8      24,000
nsq-py              15,300   45.6        35.4         29.9      15,000
asyncnsq            14,400   46          35.7         31.2      14,000
ansq                12,500   55.8        37.1         39.9      13,000
pynsq               9,100    97.3        39.1         29.6      9,100
gnsq                8,140    98.3        44.5         33.7      8,100
==================  =======  ==========  ===========  ========  ========

.. rubric:: Publish lists of 1000, and one generator (``publish-many``)

===================  =========  ==========  ===========  ========  =========
Client               msg/s      CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
===================  =========  ==========  ===========  ========  =========
simplensq:generator  1,400,000  0.614       0.555        16.4      1,000,000
simplensq            1,240,000  0.524       0.545        15.9      1,000,000
bare                 1,340,000  0.381       0.523        19.2      1,000,000
nsq-py               907,000    0.695       0.563        30.5      850,000
asyncnsq             862,000    0.804       0.561        32        700,000
ansq                 936,000    0.671       0.565        40.7      670,000
pynsq                90,700     10.7        0.479        30.2      89,000
gnsq                 830,000    0.857       0.521        34.3      790,000
===================  =========  ==========  ===========  ========  =========

.. rubric:: Whole process publishing once (``once``)

=============  ====  ==========  ========
Client         ms    CPU µs/msg  Messages
=============  ====  ==========  ========
simplensq      47.2  46,100      5
simplensq:pub  53.8  53,000      5
bare           25.8  25,100      5
ansq           191   191,000     5
asyncnsq       115   115,000     5
gnsq           143   142,000     5
nsq-py         136   135,000     5
pynsq          109   108,000     5
=============  ====  ==========  ========

.. rubric:: batches(1000), run() and run(workers=4) against the plain loop (``workers``)

=================  =======  ==========  ===========  ========  ========
Client             msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=================  =======  ==========  ===========  ========  ========
simplensq          482,000  1.5         1.94         19.3      450,000
simplensq:batches  516,000  1.55        1.8          20.8      520,000
simplensq:run      501,000  1.61        1.77         19.2      420,000
simplensq:run4     436,000  1.83        1.82         19.7      440,000
=================  =======  ==========  ===========  ========  ========

.. rubric:: Command line: publish lines (``pub``)

=============  =======  ==========  ===========  =========
Client         msg/s    CPU µs/msg  nsqd µs/msg  Messages
=============  =======  ==========  ===========  =========
simplensq:pub  852,000  0.73        0.727        1,000,000
to_nsq         15,100   50          32.6         44,000
=============  =======  ==========  ===========  =========

.. rubric:: Command line: print lines (``sub``)

=============  =======  ==========  ===========  ========  =========
Client         msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=============  =======  ==========  ===========  ========  =========
simplensq      500,000  1.45        1.84         19.4      1,000,000
simplensq:sub  438,000  1.88        1.86                   1,000,000
nsq_tail       48,200   17.5        15                     140,000
=============  =======  ==========  ===========  ========  =========

.. rubric:: Bus.request against two bare confirmed publishes (``request``)

=========  ======  ==========  ===========  ========  ========
Client     msg/s   CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  ======  ==========  ===========  ========  ========
simplensq  1,860   275         241          17.6      1,800
bare       14,900  30.3        50.3         18.8      15,000
=========  ======  ==========  ===========  ========  ========

.. rubric:: Idle subscription (``idle``)

=========  ===========  ========  ========
Client     % of a core  Peak MiB  Messages
=========  ===========  ========  ========
simplensq  0.107        17.1      1
=========  ===========  ========  ========

.. rubric:: Drain 100,000 messages (``drain-1e5``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  445,000  1.59        1.92         19.2      100,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 1,000,000 messages (``drain-1e6``)

=========  =======  ==========  ===========  ========  =========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  =========
simplensq  516,000  1.53        1.81         19.2      1,000,000
=========  =======  ==========  ===========  ========  =========

.. rubric:: 10,000,000 messages from a concurrent publisher (``stream-1e7``)

=========  =======  ==========  ===========  ========  ==========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ==========
simplensq  424,000  1.5         2.46         19.4      10,000,000
=========  =======  ==========  ===========  ========  ==========

.. rubric:: Drain 20 B bodies (``size-20``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  493,000  1.32        1.75         19        340,000
bare       669,000  0.434       2.05         18.9      460,000
nsq-py     409,000  2.19        1.72         29.8      280,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 16 KiB bodies (``size-16k``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  95,500   9.76        9.46         26.4      33,000
bare       105,000  6.17        10.5         18.6      33,000
nsq-py     19,100   51.8        10.3         29.7      13,000
asyncnsq   19,600   49.4        17.9         31.5      14,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 1 MiB bodies (``size-1m``)

=========  =====  ==========  ===========  ========  ========
Client     msg/s  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =====  ==========  ===========  ========  ========
simplensq  1,640  551         385          28.6      510
bare       2,590  207         380          20.5      510
nsq-py     98.3   10,200      501          37.4      69
asyncnsq   326    3,060       340          34.9      230
=========  =====  ==========  ===========  ========  ========

.. rubric:: Drain bodies of 20 B to 1 MiB (``size-mixed``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  327,000  2.63        2.33         25.5      230,000
bare       500,000  0.831       2.21         20.8      360,000
nsq-py     47,000   21.2        2.74         34.5      32,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 3 nodes, backlog even (``nodes-3``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  459,000  1.58        1.88         19.4      300,000
bare       887,000  0.474       1.7          18.9      590,000
nsq-py     304,000  2.92        2.02         29.5      210,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 3 nodes, backlog on one (``nodes-3-one``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  480,000  1.51        1.89         19.3      340,000
bare       600,000  0.548       2.03         18.6      430,000
nsq-py     270,000  3.44        1.92         29.6      190,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 20 nodes, backlog even (``nodes-20``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  290,000  2.35        2.91         19.3      180,000
bare       627,000  0.539       2.45         21.1      440,000
nsq-py     174,000  3.76        5.8          29.9      120,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain 20 nodes, backlog on one (``nodes-20-one``)

=========  =======  ==========  ===========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =======  ==========  ===========  ========  ========
simplensq  415,000  1.71        2.12         19.3      290,000
bare       573,000  0.595       2.13         18.7      400,000
nsq-py     82,000   11          6.57         29.7      57,000
=========  =======  ==========  ===========  ========  ========

.. rubric:: Drain with a 1 ms loop body (``body-1ms``)

=========  =====  ==========  ===========  ========  ========
Client     msg/s  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =====  ==========  ===========  ========  ========
simplensq  915    53          19.9         17.2      500
bare       933    12.8        7.09         18.6      500
nsq-py     915    31.1        15.5         29.5      500
=========  =====  ==========  ===========  ========  ========

.. rubric:: Drain with a 100 ms loop body (``body-100ms``)

=========  =====  ==========  ===========  ========  ========
Client     msg/s  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  =====  ==========  ===========  ========  ========
simplensq  9.76   2,870       968          17.1      5
bare       9.93   429         542          18.5      5
nsq-py     9.93   421         540          29.6      5
=========  =====  ==========  ===========  ========  ========

.. rubric:: Latency in 10 bursts of 100 a second (``bursts``)

=========  ======  ======  ==========  ===========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  nsqd µs/msg  Peak MiB  Messages
=========  ======  ======  ==========  ===========  ========  ========
simplensq  3.66    4.37    25.7        33           17.3      2,000
bare       2.21    4.93    20.1        56.4         18.7      2,000
pynsq      5.44    132     59.2        57.2         29.7      2,000
=========  ======  ======  ==========  ===========  ========  ========

.. rubric:: Drain over a 20 ms round trip (``far-drain``)

=========  =======  ==========  ===========  =========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  RDY/msg    Peak MiB  Messages
=========  =======  ==========  ===========  =========  ========  ========
simplensq  88,400   2.68        2.95         0.0000982  18.2      71,000
bare       113,000  0.858       2.93         0.0000091  18.7      110,000
nsq-py     79,300   3.71        2.64         0.000555   29.7      72,000
=========  =======  ==========  ===========  =========  ========  ========

.. rubric:: Latency at 100 messages/s, 20 ms round trip (``far-100``)

=========  ======  ======  ==========  ===========  =======  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  nsqd µs/msg  RDY/msg  Peak MiB  Messages
=========  ======  ======  ==========  ===========  =======  ========  ========
simplensq  24.6    34.8    204         220          0.115    17.3      200
bare       10.3    10.5    89.2        244          0.005    18.6      200
pynsq      136     255     92.2        199          0.01     29.6      200
=========  ======  ======  ==========  ===========  =======  ========  ========

.. rubric:: RDY commands in a drain (``rdy-drain``)

=========  =======  ==========  ===========  =========  ========  ========
Client     msg/s    CPU µs/msg  nsqd µs/msg  RDY/msg    Peak MiB  Messages
=========  =======  ==========  ===========  =========  ========  ========
simplensq  425,000  1.57        1.9          0.000413   19.1      290,000
bare       575,000  0.541       1.88         0.0000026  18.7      390,000
nsq-py     301,000  3.09        1.91         0.000539   29.7      200,000
=========  =======  ==========  ===========  =========  ========  ========

.. rubric:: RDY commands at 100 messages/s (``rdy-100``)

=========  ======  ======  ==========  ===========  =======  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  nsqd µs/msg  RDY/msg  Peak MiB  Messages
=========  ======  ======  ==========  ===========  =======  ========  ========
simplensq  0.581   0.79    390         309          0.005    17.2      200
bare       0.341   0.468   79.4        241          0.005    18.6      200
pynsq      124     243     108         227          0.01     29.5      200
=========  ======  ======  ==========  ===========  =======  ========  ========

.. rubric:: RDY commands at 3,000 messages/s (``rdy-3000``)

=========  ======  ======  ==========  ===========  ========  ========  ========
Client     p50 ms  p99 ms  CPU µs/msg  nsqd µs/msg  RDY/msg   Peak MiB  Messages
=========  ======  ======  ==========  ===========  ========  ========  ========
simplensq  0.985   2.76    137         117          0.0392    17.5      6,000
bare       0.151   0.93    36.5        123          0.000167  18.8      6,000
pynsq      13.9    23.8    45.1        72.4         0.000333  29.8      6,000
=========  ======  ======  ==========  ===========  ========  ========  ========
