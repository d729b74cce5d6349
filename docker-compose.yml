# A small NSQ cluster for programs on the host:
#
#   nsqlookupd  127.0.0.1:4161 (HTTP)
#   nsqd1       127.0.0.1:4150 (TCP), 4151 (HTTP)
#   nsqd2       127.0.0.1:4250 (TCP), 4251 (HTTP)
#   nsqadmin    http://127.0.0.1:4171
#
# An nsqd advertises one address, and both the host and nsqadmin must be able to connect to it.
# So all the services use nsqadmin's network, and each port is published with the same number.
# Then "127.0.0.1:4150" works both inside and outside the containers. To reach the cluster from a
# service of your own, give it `network_mode: service:nsqadmin`.

x-nsq: &nsq
  image: nsqio/nsq:v1.3.0

# Each check has "-Y off", because Docker may put an http_proxy into the containers.
x-healthcheck: &healthcheck
  interval: 1s
  timeout: 3s
  retries: 30

x-nsqd: &nsqd
  <<: *nsq
  network_mode: service:nsqadmin
  depends_on:
    nsqlookupd:
      condition: service_healthy  # An nsqd that finds no lookupd waits 15 s to try again.

services:
  nsqadmin:
    <<: *nsq
    command: /nsqadmin --http-address=0.0.0.0:4171 --lookupd-http-address=127.0.0.1:4161
    ports:
      - "127.0.0.1:4150:4150"
      - "127.0.0.1:4151:4151"
      - "127.0.0.1:4250:4250"
      - "127.0.0.1:4251:4251"
      - "127.0.0.1:4160:4160"
      - "127.0.0.1:4161:4161"
      - "127.0.0.1:4171:4171"
    healthcheck:
      <<: *healthcheck
      test: wget -Y off -q -O /dev/null http://127.0.0.1:4171/ping

  nsqlookupd:
    <<: *nsq
    network_mode: service:nsqadmin
    command: >-
      /nsqlookupd --tcp-address=0.0.0.0:4160 --http-address=0.0.0.0:4161
      --broadcast-address=127.0.0.1
    healthcheck:
      <<: *healthcheck
      test: wget -Y off -q -O /dev/null http://127.0.0.1:4161/ping

  nsqd1:
    <<: *nsqd
    command: >-
      /nsqd --tcp-address=0.0.0.0:4150 --http-address=0.0.0.0:4151
      --broadcast-address=127.0.0.1 --lookupd-tcp-address=127.0.0.1:4160
    healthcheck:
      <<: *healthcheck
      test: wget -Y off -q -O /dev/null http://127.0.0.1:4151/ping

  nsqd2:
    <<: *nsqd
    command: >-
      /nsqd --tcp-address=0.0.0.0:4250 --http-address=0.0.0.0:4251
      --broadcast-address=127.0.0.1 --lookupd-tcp-address=127.0.0.1:4160
    healthcheck:
      <<: *healthcheck
      test: wget -Y off -q -O /dev/null http://127.0.0.1:4251/ping
