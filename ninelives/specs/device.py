"""How a worker uses its device."""

from typing import Literal

import msgspec

Backend = Literal["reference", "cpu"]


class DeviceSpec(msgspec.Struct, frozen=True, kw_only=True):
    step_cost_tokens: int = 16  # reading the weights takes as long as computing so many tokens
