"""The witnesses of the repairs that keep small values."""

import torch

from tests.conformance.witnesses import Witness

WITNESSES = {
    "take_exact_remainders": Witness(lambda x: x % 0.1, torch.tensor([1.0, 1000.0])),
    "floor_the_exact_quotient": Witness(lambda x: x // 0.1, torch.tensor([1.0, 2.0])),
    "divide_a_number": Witness(lambda x: 7.5 % x, torch.tensor([2.0, -4.0]), falls_back=True),
    "find_the_quadrant": Witness(
        lambda x: x[:, None].atan2(x), torch.tensor([-0.0, 0.0, -2.0, 1e-8, torch.inf, -torch.inf, torch.nan])
    ),
    "take_a_square_root": Witness(lambda x: x**0.5, torch.tensor([-torch.inf, 4.0])),
    "truncate_the_quotient": Witness(
        lambda x: x.div(x / 4, rounding_mode="trunc"), torch.tensor([2.0**-13]).half()
    ),
}
