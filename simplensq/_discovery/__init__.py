"""Finding nodes through nsqlookupd and DNS, for publishers, subscriptions and administration."""
