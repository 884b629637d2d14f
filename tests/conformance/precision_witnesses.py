"""The witnesses of the repairs that keep small values."""

import torch

from tests.conformance.witnesses import Witness

WITNESSES = {
    "keep_small_remainders": Witness(lambda x: x % 2.5, torch.tensor([1e-08, -1.0])),
    "find_the_quadrant": Witness(
        lambda x: x[:, None].atan2(x), torch.tensor([-0.0, 0.0, -2.0, 1e-8, torch.inf, -torch.inf, torch.nan])
    ),
    "truncate_the_quotient": Witness(
        lambda x: x.div(x / 4, rounding_mode="trunc"), torch.tensor([2.0**-13]).half()
    ),
}
