from unittest import mock

import pytest
import torch

from fsod import InputError
from fsod.enums import Precision
from fsod.utils import device
from fsod.utils.device import DeviceConfig


@pytest.mark.parametrize(("device_name", "is_deterministic"), [("cuda", True), ("cpu", False)])
def test_deterministic_kernels_are_scoped_to_gpu_work(device_name, is_deterministic):
    with DeviceConfig(torch.device(device_name), Precision.FP32, 1).use_threads():
        assert torch.are_deterministic_algorithms_enabled() == is_deterministic
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.fixture
def native_bf16(monkeypatch):
    """A CPU that reports bf16 support. The returned mock is its backward pass."""
    monkeypatch.setattr(device, "_supports_bf16_training", device._supports_bf16_training.__wrapped__)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.ops.aten, "convolution_backward", backward := mock.Mock())
    return backward


def test_auto_precision_selects_native_bf16(native_bf16):
    assert DeviceConfig.from_options().precision is Precision.BF16


def test_bf16_without_backward_pass_is_unsupported(native_bf16):
    native_bf16.side_effect = RuntimeError("DNNL does not support bf16/f16 backward on the platform with avx2_vnni_2")
    assert DeviceConfig.from_options().precision is Precision.FP32
    with pytest.raises(InputError, match="bf16 is not supported"):
        DeviceConfig.from_options(precision=Precision.BF16)
