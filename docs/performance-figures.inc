.. Written by `python -m benchmarks.render`.

=================================================  =========  =======  =======  ========  ======  ======  ======
Work                                               simplensq  bare     nsq-py   asyncnsq  ansq    pynsq   gnsq
=================================================  =========  =======  =======  ========  ======  ======  ======
Drain a backlog, messages a second                 658,000    817,000  603,000  113,000   90,200  60,000  49,100
Drain a backlog, µs of CPU for each                0.906      0.285    1.49     7.09      9.69    14.6    20.3
Drain at a round trip of 80 ms, messages a second  30,800              23,900
Drain beside 4 busy threads, messages a second     6,810      7,230    280      3,940     4,260   20.6    24
Drain with max_in_flight=1, messages a second      6,300                                          12,600
Steady 100/s, median latency in ms                 0.52       0.176    122                        122
Steady 100/s, µs of CPU for each                   325        57.4     24.7                       54.1
Steady 3,000/s, median latency in ms               2.29       0.0706   11.7                       12.2
Steady 3,000/s, µs of CPU for each                 13.3       19.5     3.85                       23
Confirmed publishes a second                       28,400     29,400   15,800   17,700    13,500  12,100  10,900
A process that publishes once, ms                  42         23.4     109      97.3      163     90      117
=================================================  =========  =======  =======  ========  ======  ======  ======

The last row is for a direct nsqd. Through nsqlookupd, simplensq takes 75.1 ms.

:Hardware: 2 cores (AMD EPYC, x86_64), 24 GiB
:System: Linux 7.3.0-fc-v793
:Python: 3.13.16
:Server: nsqd v1.3.0 (built w/go1.26.3)
:simplensq: 0.3.0
:Peers: nsq-py 0.1.12, asyncnsq 2.0.1, ansq 0.3.0, pynsq 0.9.1, gnsq 1.0.2
:Rounds: 3
