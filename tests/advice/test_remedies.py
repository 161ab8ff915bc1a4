"""A finding names its own cause, and claims only the time that its remedy would gain."""

import pytest

from advice.loops import MS, US, Loop, only, run


def first_launches(build, stated):
    loop = Loop(build)
    for repeat in range(3):
        for name in ("a", "b", "c", "d"):
            began, slow_ns = loop.host_ns, 20 * MS * (repeat == 0)
            op = loop.op("aten::relu", slow_ns + 10 * US)
            call = build.call("cudaLaunchKernel", began, loop.host_ns, op=op, **loop.process)
            build.kernel(name, loop.host_ns, loop.host_ns + 9 * US, op, call=call, **loop.process)
            if stated and slow_ns:
                build.range("Lazy Function Loading", began, began + slow_ns, **loop.process)
    return loop


@pytest.mark.parametrize("stated", [True, False])
def test_kernels_loaded_at_their_first_launch(build, stated):
    finding = only(first_launches(build, stated).advice, "kernel_loading")
    assert finding["saving_ns"] == pytest.approx(60 * MS, rel=0.01)  # the first is before the device's first task
    assert ("It was not recorded" in finding["evidence"]) != stated and "CUDA_MODULE_LOADING" in finding["remedy"]


@pytest.mark.parametrize("broadcasts", [True, False])
def test_broadcast_buffers_is_credited_only_with_the_buffers(tmp_path, broadcasts):
    def step(loop):
        loop.launch(100 * US, "c10d::broadcast_" if broadcasts else "aten::mm")
        loop.op("aten::unflatten_dense_tensors", 9 * MS)
        loop.python(2 * MS)
        loop.launch(100 * US)
        loop.op("aten::_foreach_add_", 3 * MS)
        loop.launch(100 * US)

    advice = run(tmp_path, step).advice
    credited = advice["remedy"].str.contains("broadcast_buffers")
    assert advice.loc[credited, "saving_ns"].sum() == pytest.approx(45 * MS * broadcasts, rel=0.02)
    assert advice.loc[~credited, "saving_ns"].sum() == pytest.approx((25 if broadcasts else 70) * MS, rel=0.05)


def test_gradient_views_are_credited_only_with_the_gradients_copies(tmp_path):
    def step(loop):
        for _ in range(10):
            loop.copy("device_to_device", 2 * US, host_ns=100 * US, bytes=1024)
        for _ in range(10):
            began = loop.host_ns
            outer = loop.op("torch.distributed.ddp.reducer::copy_bucket_to_grad", 50 * US)
            copy = loop.build.op("aten::copy_", began, loop.host_ns, outer, **loop.process)
            loop._queue(loop.build.transfer, "device_to_device", 2 * US, copy, "cudaMemcpyAsync", {"bytes": 1024})

    advice = run(tmp_path, step).advice
    assert list(advice["remedy"].str.contains("gradient_as_bucket_view")) == [False, True]
    assert list(advice["saving_ns"]) == pytest.approx([5 * MS, 2.5 * MS], rel=0.1)
