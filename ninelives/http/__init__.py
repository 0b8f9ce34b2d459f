"""The aiohttp server, built on the public Engine alone."""
