"""Tells the addresses of the public internet from all others."""

from ipaddress import IPv4Address, IPv6Address, ip_network

_GLOBAL_UNICAST = ip_network("2000::/3")  # the rest of IPv6 is local, multicast or reserved
_NAT64 = ip_network("64:ff9b::/96")
# Python's own lists differ between its releases, and count some of these as global.
_SPECIAL = [
    ip_network(text)
    for text in (
        "168.63.129.16/32",  # Azure's platform services, at an address that only looks public
        "192.0.0.0/24",  # protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "2001::/23",  # protocol assignments, with Teredo's tunnels
        "2002::/16",  # 6to4 tunnels
        "3fff::/20",  # documentation
    )
]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that stands for an IPv4 one is judged as that."""
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address.scope_id or address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in one for one in _SPECIAL)
