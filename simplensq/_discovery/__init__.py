"""What publishers and subscriptions share in finding nodes through nsqlookupd."""
