"""`ninelives run-batch`: a file of requests through the HTTP endpoints, into a file that survives a kill."""
