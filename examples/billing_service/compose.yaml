# An ordinary Compose file. Docker chooses the ports on the host, and nsqd advertises a name that
# only other containers can resolve. The tests work with it as it is.
services:
  nsqlookupd:
    image: nsqio/nsq:v1.3.0
    command: /nsqlookupd
    ports:
      - "127.0.0.1::4161"

  nsqd:
    image: nsqio/nsq:v1.3.0
    command: /nsqd --lookupd-tcp-address=nsqlookupd:4160 --broadcast-address=nsqd
    depends_on:
      - nsqlookupd
    ports:
      - "127.0.0.1::4150"
      - "127.0.0.1::4151"

  nsqadmin:
    image: nsqio/nsq:v1.3.0
    command: /nsqadmin --lookupd-http-address=nsqlookupd:4161
    depends_on:
      - nsqlookupd
    ports:
      - "127.0.0.1::4171"
