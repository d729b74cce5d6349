.. Written by `python -m benchmarks.render`.

=================================================  =========  =======  =======  ========  ======  ======  ======
Work                                               simplensq  bare     nsq-py   asyncnsq  ansq    pynsq   gnsq
=================================================  =========  =======  =======  ========  ======  ======  ======
Drain a backlog, messages a second                 350,000    589,000  314,000  57,300    46,000  30,100  20,900
Drain a backlog, µs of CPU for each                1.93       0.508    2.79     14.6      18      30.9    47.6
Drain at a round trip of 80 ms, messages a second  29,700              24,100
Drain beside 4 busy threads, messages a second     18,900     10,500   563      9,710     6,970   31.2    23
Drain with max_in_flight=1, messages a second      4,340                                          8,250
Steady 100/s, median latency in ms                 0.815      0.415    129                        130
Steady 100/s, µs of CPU for each                   458        123      33.6                       67.1
Steady 3,000/s, median latency in ms               2.86       0.156    12                         13.2
Steady 3,000/s, µs of CPU for each                 40.6       42.9     8.67                       42.9
Confirmed publishes a second                       13,900     21,300   10,100   10,400    9,160   7,180   6,270
A process that publishes once, ms                  55.3       26.5     153      122       257     125     151
=================================================  =========  =======  =======  ========  ======  ======  ======

The last row is for a direct nsqd. Through nsqlookupd, simplensq takes 181 ms.

:Hardware: 2 cores (AMD EPYC, x86_64), 24 GiB
:System: Linux 6.18.44-fc-v5939
:Python: 3.13.16
:Server: nsqd v1.3.0 (built w/go1.26.3)
:simplensq: 0.2.0
:Peers: nsq-py 0.1.12, asyncnsq 2.0.1, ansq 0.3.0, pynsq 0.9.1, gnsq 1.0.2
:Rounds: 3
