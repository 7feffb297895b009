import copy

import pytest
import torch

from fsod.utils.device import DeviceConfig, compute_module_sha256
from yolov8_lite.blocks import Conv
from yolov8_lite.fusion import copy_trained_weights, make_frozen_copy, make_fused_copy


@pytest.mark.parametrize("make_copy", [make_frozen_copy, make_fused_copy])
def test_fused_copy_computes_same_function_in_train_mode(detector, images, make_copy):
    torch.testing.assert_close(make_copy(detector).train()(images)[:2], detector(images)[:2], atol=1e-4, rtol=1e-4)


def test_unfusing_restores_trained_function_without_changing_source(detector, images):
    checksum, fused, target = compute_module_sha256(detector), make_fused_copy(detector), copy.deepcopy(detector)
    with torch.no_grad():
        for parameter in fused.parameters():
            parameter.mul_(1.02)
    copy_trained_weights(fused, target)
    torch.testing.assert_close(target(images)[:2], fused(images)[:2], atol=1e-3, rtol=1e-3)
    assert compute_module_sha256(detector) == checksum


def test_frozen_weights_are_packed_once_per_thread_count(monkeypatch):
    pack_weight, thread_counts = torch.ops.mkldnn._reorder_convolution_weight, []

    def record_thread_count(*arguments):
        thread_counts.append(torch.get_num_threads())
        return pack_weight(*arguments)

    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_convolution_weight", record_thread_count)
    block, generator = Conv(16, 32, 3).eval(), torch.Generator().manual_seed(0)
    block.conv.init_weights(generator)
    frozen, inputs = make_frozen_copy(block), torch.rand(1, 16, 8, 8, generator=generator)
    for threads in (1, 2, 1, 2):
        with DeviceConfig.from_options(threads=threads).use_threads():
            torch.testing.assert_close(frozen(inputs), block(inputs))
    assert thread_counts == [1, 2]
