"""The cores, each of which supervises one replica, and the router that shares requests among them."""
