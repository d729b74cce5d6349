"""The stand-in for nsqlookupd, which knows the nodes that have each topic."""
