"""The HTTP calls of one nsqd or nsqlookupd. Discovery and ``simplensq.admin`` both use them."""
