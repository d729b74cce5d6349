.. Written by `python -m benchmarks.render`.

====================================  =========  =======  =======  ========  ======  ======  ======
Work                                  simplensq  bare     nsq-py   asyncnsq  ansq    pynsq   gnsq
====================================  =========  =======  =======  ========  ======  ======  ======
Drain a backlog, messages a second    284,000    454,000  198,000  44,300    41,800  23,000  20,200
Drain a backlog, µs of CPU for each   2.65       0.765    4.49     21        21      37.2    49.5
Steady 100/s, median latency in ms    0.708      0.399    123                        123
Steady 100/s, µs of CPU for each      438        114      32.6                       113
Steady 3,000/s, median latency in ms  2.42       0.142    12                         13.9
Steady 3,000/s, µs of CPU for each    30.3       43.5     9.49                       66.4
Confirmed publishes a second          19,400     26,500   12,000   13,900    12,300  9,210   8,130
A process that publishes once, ms     52.5       27.7     151      129       234     115     158
====================================  =========  =======  =======  ========  ======  ======  ======

The last row is for a direct nsqd. Through nsqlookupd, simplensq takes 166 ms.

========================================================  ======  ========  =======
Goal                                                      Target  Measured  Verdict
========================================================  ======  ========  =======
Drain: rate / bare                                        ≥ 0.9   0.625     missed
Drain: rate / asyncnsq                                    ≥ 3     6.4       met
Drain: CPU / nsq-py                                       ≤ 0.45  0.59      missed
Drain over TLS: rate / best peer                          ≥ 2     9.01      met
Drain over TLS: rate / bare                               ≥ 0.8   0.605     missed
Drain over snappy: rate / best peer                       ≥ 2     7.59      met
Drain over snappy: rate / bare                            ≥ 0.8   0.685     missed
Drain over deflate: rate / best peer                      ≥ 2     2.74      met
Drain over deflate: rate / bare                           ≥ 0.8   0.935     met
Drain 3 nodes: rate / bare                                ≥ 0.7   0.534     missed
Drain 20 nodes: rate / bare                               ≥ 0.6   0.607     met
Drain 1 MiB bodies: rate / bare                           ≥ 0.85  0.567     missed
Drain beside busy threads: rate / best peer, worst round  ≥ 2     0.613     missed
Steady 100/s: CPU / pynsq                                 ≤ 3     3.87      missed
Steady 100/s: p50 / pynsq                                 ≤ 0.01  0.00577   met
Steady 100/s: CPU, 3 nodes / 1                            ≤ 2     0.967     met
Steady 100/s: CPU, 20 nodes / 1                           ≤ 2     1.05      met
Steady 1,000/s: CPU / pynsq                               ≤ 1.2   1.25      missed
Steady 1,000/s: p50 / pynsq                               ≤ 0.05  0.0472    met
Steady 1,000/s: CPU, 3 nodes / 1                          ≤ 2     0.98      met
Steady 1,000/s: CPU, 20 nodes / 1                         ≤ 2     1.82      met
Steady 3,000/s: CPU / pynsq                               ≤ 0.5   0.456     met
Steady 3,000/s: p50 / pynsq                               ≤ 0.15  0.174     missed
Steady 3,000/s: CPU, 3 nodes / 1                          ≤ 2     0.983     met
Steady 3,000/s: CPU, 20 nodes / 1                         ≤ 2     2.24      missed
Steady 10,000/s: CPU / nsq-py                             ≤ 1.2   1.31      missed
Steady 10,000/s: p50 / nsq-py                             ≤ 0.6   0.646     missed
Steady 10,000/s: CPU, 3 nodes / 1                         ≤ 2     1.17      met
Steady 10,000/s: CPU, 20 nodes / 1                        ≤ 2     2.25      missed
Steady 30,000/s: CPU / nsq-py                             ≤ 0.8   0.849     missed
Steady 30,000/s: CPU, 3 nodes / 1                         ≤ 2     1.04      met
Steady 30,000/s: CPU, 20 nodes / 1                        ≤ 2     1.58      met
Steady 100/s: p99 / pynsq                                 ≤ 0.05  0.00433   met
Burst of slow jobs for a fleet: time / ideal              ≤ 1.1   1.01      met
publish: rate / asyncnsq                                  ≥ 1.3   1.39      met
publish_many, lists: rate / asyncnsq                      ≥ 1.15  1.39      met
publish_many, generator: rate / asyncnsq                  ≥ 1.15  2.16      met
publish: CPU / bare                                       ≤ 1.15  1.85      missed
publish_many: CPU / bare                                  ≤ 1.25  1.22      met
pipeline: rate / best peer's confirmed publish            ≥ 10    38        met
Publishing once, library: time / best peer                ≤ 0.45  0.458     missed
Publishing once, with a spool: time / best peer           ≤ 0.45  0.484     missed
Publishing once, command: time / best peer                ≤ 0.5   0.56      missed
publish with a spool and healthy nodes: rate / without    ≥ 0.95  0.952     met
publish_many into a spool: rate / publish_many            ≥ 0.15  0.212     met
Flush: rate / publish_many                                ≥ 0.15  0.389     met
Spool's peak memory: 10⁶ / 10⁵ messages                   ≤ 1.2   1         met
batches(1000): rate / plain loop                          ≥ 0.7   1.02      met
run(): rate / plain loop                                  ≥ 0.7   0.927     met
run(workers=4): rate / plain loop                         ≥ 0.7   0.887     met
simplensq sub: rate / plain loop                          ≥ 0.7   0.896     met
simplensq move: rate / plain loop                         ≥ 0.4   0.638     met
Plain loop with telemetry: rate / without                 ≥ 0.9   0.938     met
run(processes=2), 5 ms: rate / one worker                 ≥ 1.7   1.9       met
run(processes=2), empty: rate / executor                  ≥ 1     2.05      met
simplensq pub: rate / to_nsq                              ≥ 20    55.6      met
simplensq sub: rate / nsq_tail                            ≥ 5     7.7       met
Bus.request: time / two bare publishes                    ≤ 5     9.93      missed
Bus with 100 subjects: rate / one subject                 ≥ 0.7   0.835     met
Bus with 100 subjects: threads                            ≤ 8     2         met
Idle subscription: percent of a core                      ≤ 0.5   0.0767    met
1,000 idle subscriptions: percent of a core               ≤ 2     1.38      met
1,000 idle subscriptions: threads                         ≤ 4     2         met
1,000 idle subscriptions: MiB more than one               ≤ 40    22.2      met
CPU per message: 10⁶ / 10⁵ messages                       ≤ 1.2   0.858     met
CPU per message: 20 nodes / 1                             ≤ 1.5   0.735     met
CPU per byte: 1 MiB / 16 KiB                              ≤ 1.2   0.887     met
Peak memory: 10⁷ / 10⁶ messages                           ≤ 1.2   1.01      met
========================================================  ======  ========  =======

:Hardware: 2 cores (AMD EPYC, x86_64), 24 GiB
:System: Linux 7.3.0-fc-v793
:Python: 3.13.16
:Server: nsqd v1.3.0 (built w/go1.26.3)
:simplensq: 0.2.0
:Peers: nsq-py 0.1.12, asyncnsq 2.0.1, ansq 0.3.0, pynsq 0.9.1, gnsq 1.0.2
:Rounds: 3
