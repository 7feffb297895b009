import random

import pytest
import torch
import torch.nn.functional as F

from yolov8_lite import winograd
from yolov8_lite.fusion import make_frozen_copy, make_fused_copy


@pytest.mark.parametrize("seed", range(16))
def test_output_and_gradients_match_direct_convolution(seed, monkeypatch):
    monkeypatch.setattr(winograd, "_CHUNK_PIXELS", 200)
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch_size, in_channels, out_channels, height, width = (rng.randint(1, limit) for limit in (5, 9, 9, 14, 14))
    shapes = (batch_size, in_channels, height, width), (out_channels, in_channels, 3, 3), (out_channels,)
    x, weight, bias = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    x.requires_grad_(seed % 3 > 0 or seed >= 12)
    weight.requires_grad_(seed < 12)
    bias = bias if seed % 2 else None
    inputs = [tensor for tensor in (x, weight, bias) if tensor is not None and tensor.requires_grad]

    outputs = winograd._WinogradFunction.apply(x, weight, bias), F.conv2d(x, weight, bias, padding=1)
    grad_output = torch.randn(outputs[1].shape, generator=generator)
    actual, expected = ((output, *torch.autograd.grad(output, inputs, grad_output)) for output in outputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=3e-4)


@pytest.fixture
def compute_error(detector):
    """The largest difference in box logits between a Winograd copy and the detector."""
    images = torch.rand(1, 3, 256, 256, generator=torch.Generator().manual_seed(0))
    return lambda make_copy: (
        (winograd.enable_winograd(make_copy(detector))(images).box_logits - detector(images).box_logits).abs().max()
    )


@pytest.mark.parametrize("make_copy", [make_fused_copy, make_frozen_copy])
def test_network_output_is_unchanged(compute_error, monkeypatch, make_copy):
    monkeypatch.setattr(winograd, "_IS_AVX2", True)
    assert compute_error(make_copy) < 0.01


@pytest.mark.parametrize("is_avx2", [True, False])
@pytest.mark.parametrize("make_copy", [make_fused_copy, make_frozen_copy])
def test_network_output_depends_on_winograd_only_on_avx2(compute_error, monkeypatch, make_copy, is_avx2):
    convolve_tiles = winograd._convolve_tiles
    monkeypatch.setattr(winograd, "_IS_AVX2", is_avx2)
    monkeypatch.setattr(winograd, "_convolve_tiles", lambda *arguments: 0 * convolve_tiles(*arguments))
    assert (compute_error(make_copy) > 0.2) == is_avx2
