.. Written by `python -m benchmarks.render`.

====================================  =========  =======  =======  ========  ======  ======  ======
Work                                  simplensq  bare     nsq-py   asyncnsq  ansq    pynsq   gnsq
====================================  =========  =======  =======  ========  ======  ======  ======
Drain a backlog, messages a second    670,000    845,000  576,000  102,000   91,900  57,800  47,000
Drain a backlog, µs of CPU for each   0.883      0.297    1.59     8.2       9.29    14.9    21.2
Steady 100/s, median latency in ms    0.242      0.116    118                        117
Steady 100/s, µs of CPU for each      147        29.9     18.9                       35.1
Steady 3,000/s, median latency in ms  1.8        0.0665   11.5                       12.4
Steady 3,000/s, µs of CPU for each    13.7       18.1     3.89                       21.4
Confirmed publishes a second          30,400     24,100   17,500   22,400    19,000  14,400  12,300
A process that publishes once, ms     36.8       17.8     97.4     85.9      142     78.9    109
====================================  =========  =======  =======  ========  ======  ======  ======

The last row is for a direct nsqd. Through nsqlookupd, simplensq takes 108 ms.

========================================================  ======  ========  =======
Goal                                                      Target  Measured  Verdict
========================================================  ======  ========  =======
Drain: rate / bare                                        ≥ 0.9   0.792     missed
Drain: rate / asyncnsq                                    ≥ 3     6.59      met
Drain: CPU / nsq-py                                       ≤ 0.45  0.554     missed
Drain over TLS: rate / best peer                          ≥ 2     6.72      met
Drain over TLS: rate / bare                               ≥ 0.8   0.745     missed
Drain over snappy: rate / best peer                       ≥ 2     6.11      met
Drain over snappy: rate / bare                            ≥ 0.8   0.794     missed
Drain over deflate: rate / best peer                      ≥ 2     1.69      missed
Drain over deflate: rate / bare                           ≥ 0.8   1.17      met
Drain 3 nodes: rate / bare                                ≥ 0.7   0.551     missed
Drain 20 nodes: rate / bare                               ≥ 0.6   0.617     met
Drain 1 MiB bodies: rate / bare                           ≥ 0.85  0.731     missed
Drain beside busy threads: rate / best peer, worst round  ≥ 2     2.58      met
Steady 100/s: CPU / pynsq                                 ≤ 3     4.19      missed
Steady 100/s: p50 / pynsq                                 ≤ 0.01  0.00207   met
Steady 100/s: CPU, 3 nodes / 1                            ≤ 2     1.16      met
Steady 100/s: CPU, 20 nodes / 1                           ≤ 2     1.79      met
Steady 1,000/s: CPU / pynsq                               ≤ 1.2   1.85      missed
Steady 1,000/s: p50 / pynsq                               ≤ 0.05  0.042     met
Steady 1,000/s: CPU, 3 nodes / 1                          ≤ 2     0.944     met
Steady 1,000/s: CPU, 20 nodes / 1                         ≤ 2     1.96      met
Steady 3,000/s: CPU / pynsq                               ≤ 0.5   0.64      missed
Steady 3,000/s: p50 / pynsq                               ≤ 0.15  0.145     met
Steady 3,000/s: CPU, 3 nodes / 1                          ≤ 2     1.1       met
Steady 3,000/s: CPU, 20 nodes / 1                         ≤ 2     1.8       met
Steady 10,000/s: CPU / nsq-py                             ≤ 1.2   1.88      missed
Steady 10,000/s: p50 / nsq-py                             ≤ 0.6   0.609     missed
Steady 10,000/s: CPU, 3 nodes / 1                         ≤ 2     0.884     met
Steady 10,000/s: CPU, 20 nodes / 1                        ≤ 2     0.959     met
Steady 30,000/s: CPU / nsq-py                             ≤ 0.8   0.955     missed
Steady 30,000/s: CPU, 3 nodes / 1                         ≤ 2     0.891     met
Steady 30,000/s: CPU, 20 nodes / 1                        ≤ 2     1.55      met
Steady 100/s: p99 / pynsq                                 ≤ 0.05  0.00259   met
Burst of slow jobs on 8 processes: time / ideal           ≤ 1.1   1.01      met
publish: rate / asyncnsq                                  ≥ 1.3   1.36      met
publish_many, lists: rate / asyncnsq                      ≥ 1.15  1.41      met
publish_many, generator: rate / asyncnsq                  ≥ 1.15  1.73      met
publish: CPU / bare                                       ≤ 1.15  0.988     met
publish_many: CPU / bare                                  ≤ 1.25  1.36      missed
pipeline: rate / best peer's confirmed publish            ≥ 10    60.9      met
Publishing once, library: time / best peer                ≤ 0.45  0.466     missed
Publishing once, with a spool: time / best peer           ≤ 0.45  0.469     missed
Publishing once, command: time / best peer                ≤ 0.5   0.484     met
publish with a spool and healthy nodes: rate / without    ≥ 0.95  0.897     missed
publish_many into a spool: rate / publish_many            ≥ 0.15  0.235     met
Flush: rate / publish_many                                ≥ 0.15  0.419     met
Spool's peak memory: 10⁶ / 10⁵ messages                   ≤ 1.2   1.01      met
batches(1000): rate / plain loop                          ≥ 0.7   0.994     met
run(): rate / plain loop                                  ≥ 0.7   0.941     met
run(workers=4): rate / plain loop                         ≥ 0.7   1         met
simplensq sub: rate / plain loop                          ≥ 0.7   0.903     met
simplensq move: rate / plain loop                         ≥ 0.4   0.645     met
Plain loop with telemetry: rate / without                 ≥ 0.9   0.949     met
run(processes=2), 5 ms: rate / one worker                 ≥ 1.7   1.97      met
run(processes=2), empty: rate / executor                  ≥ 1     2.15      met
simplensq pub: rate / to_nsq                              ≥ 20    63.9      met
simplensq sub: rate / nsq_tail                            ≥ 5     8.84      met
Bus.request: time / two bare publishes                    ≤ 5     5.5       missed
Bus with 100 subjects: rate / one subject                 ≥ 0.7   0.769     met
Bus with 100 subjects: threads                            ≤ 8     2         met
Idle subscription: percent of a core                      ≤ 0.5   0.0606    met
1,000 idle subscriptions: percent of a core               ≤ 2     0.705     met
1,000 idle subscriptions: threads                         ≤ 4     2         met
1,000 idle subscriptions: MiB more than one               ≤ 40    22.1      met
CPU per message: 10⁶ / 10⁵ messages                       ≤ 1.2   0.854     met
CPU per message: 20 nodes / 1                             ≤ 1.5   1.21      met
CPU per byte: 1 MiB / 16 KiB                              ≤ 1.2   0.675     met
Peak memory: 10⁷ / 10⁶ messages                           ≤ 1.2   1.03      met
========================================================  ======  ========  =======

:Hardware: 2 cores (AMD EPYC, x86_64), 24 GiB
:System: Linux 7.3.0-fc-v793
:Python: 3.13.16
:Server: nsqd v1.3.0 (built w/go1.26.3)
:simplensq: 0.2.0
:Peers: nsq-py 0.1.12, asyncnsq 2.0.1, ansq 0.3.0, pynsq 0.9.1, gnsq 1.0.2
:Rounds: 5
