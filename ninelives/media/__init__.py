"""Images and videos, from a client's URL or bytes to the pixels that a vision tower takes."""
