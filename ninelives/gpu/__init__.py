"""The device side, CPU included. The modules at this level run in the host and never import torch."""
