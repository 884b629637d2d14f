"""What to change where `torch.export` fails in a well-known place."""

from __future__ import annotations

import traceback

_BY_PLACE = {
    "torchvision/ops/boxes.py:batched_nms": (
        "torchvision's batched_nms branches on the count of boxes. Set torchvision.ops.boxes.batched_nms = "
        "lambda boxes, scores, labels, iou: torchvision.ops.nms(boxes.float() + 4096.0 * labels[:, None], "
        "scores.float(), iou), with a number above the image's size."
    ),
    "torchvision/ops/poolers.py:": (
        "An R-CNN with a feature pyramid counts its proposals in Python. Compile model.backbone alone, and "
        "assign the result to model.backbone.forward."
    ),
    "transformers/integrations/moe.py:": (
        'This loop over the experts depends on data. Call model.set_experts_implementation("batched_mm").'
    ),
}
"""By the file and the function of any frame, where export has met a question about data."""
_ASKS_DATA = "GuardOnDataDependentSymNode"
_BY_MESSAGE = {
    _ASKS_DATA: (
        "Python needs a tensor's value there, or a size that depends on one. Use torch.where or torch.cond "
        "for an `if`, x.shape[0] for len(x), and a mask for a loop over chosen rows; or compile only the "
        "part before that line."
    ),
    "0/1 specialized": "Give each dynamic axis an example of size 2 or more.",
    ".numpy() is not supported": "Export cannot follow NumPy. Use PyTorch there, or move that step outside.",
}


def way_out_of_export(error: Exception) -> str:
    """Empty for an error that is not known."""
    message, frames = f"{type(error).__name__}: {error}", traceback.extract_tb(error.__traceback__)
    places = "\n".join(f"{frame.filename}:{frame.name}" for frame in frames).replace("\\", "/")
    for place, way_out in _BY_PLACE.items():
        if _ASKS_DATA in message and place in places:
            return way_out
    return next((way_out for words, way_out in _BY_MESSAGE.items() if words in message), "")
