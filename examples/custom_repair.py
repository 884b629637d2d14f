import torch

import trtparity


def is_a_vector(node):
    return node.args[0].meta["val"].dim() == 1


@trtparity.repair(torch.ops.aten.topk.default, when=is_a_vector)
def topk_of_a_vector(x, k, dim=-1, largest=True, sorted=True):
    """TensorRT's top-k layer needs two axes."""
    return tuple(each[0] for each in x[None].topk(k, 1, largest, sorted))


def test_topk():
    report = trtparity.testing.assert_parity(lambda x: x.topk(2), (torch.tensor([3.0, 9.0, 1.0]),))
    assert "repaired by topk_of_a_vector" in report.nodes[0].reason
