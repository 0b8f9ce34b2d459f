"""`python -m tests.faults.visible_gpus`: prints the GPUs that a process is shown."""

import os

print(os.environ["CUDA_VISIBLE_DEVICES"], end="")
