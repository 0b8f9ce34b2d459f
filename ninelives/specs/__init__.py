"""What the host and the workers both know of a model, as data: its family, shapes, tensors and shares."""
