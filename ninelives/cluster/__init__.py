"""Runs the usual workers on a Ray cluster.

    host (cluster.py) -- socket pair -- driver (driver.py) -- Ray -- relay (relay.py) -- socket pair -- worker

Only the driver and the relays import Ray. Ray blocks, installs signal handlers, and ends its process when it
loses the cluster, so it gets a process that the host can kill and replace. Workers' frames cross it as bytes.
A relay lasts as long as its node, and holds the memory that outlives its rank's workers.
"""
