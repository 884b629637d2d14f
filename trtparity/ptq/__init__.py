"""Post-training quantization: calibration, Q/DQ placement and group completion. Needs only PyTorch."""

from trtparity.ptq.activation_scales import ClippingWarning
from trtparity.ptq.calibration import calibrate
from trtparity.ptq.group_completion import complete_groups
from trtparity.ptq.layer_sensitivity import LayerSensitivity, Sensitivity, sensitivity
from trtparity.ptq.moments import histogram_moments
from trtparity.ptq.quantization import quantize
from trtparity.ptq.saved_histograms import Histograms

__all__ = [
    "ClippingWarning",
    "Histograms",
    "LayerSensitivity",
    "Sensitivity",
    "calibrate",
    "complete_groups",
    "histogram_moments",
    "quantize",
    "sensitivity",
]
