"""What the actors and the worker say to one another.

Messages are frozen structs. They are encoded only on their way to and from a worker. A position is an
index into a request's token log, which is its prompt followed by its output.
"""
