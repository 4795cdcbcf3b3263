from concurrent.futures import ThreadPoolExecutor

import pytest
from torch_rig import GPU, assert_near, empty, normal, numbers, torch


class OldTensor:
    """Has only the first form of DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def test_weights_may_come_from_the_call_just_before(ops):
    """Our own GEMM lets its successor start early, and a GEMM would then fetch stale weights."""
    a, left, right = normal(8, 2048).bfloat16(), empty(2048, 4096), normal(2048, 4096).bfloat16()
    b, out = empty(2048, 2048), empty(8, 2048)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.gemm(a, ops.gemm(left, right, out=b), out=out)
    for _ in range(5):
        left.normal_()
        graph.replay()
        assert_near(out, a.float() @ b.float().T, 0.005)


def test_work_follows_the_current_stream(ops):
    a, b = torch.zeros(64, 256, dtype=torch.bfloat16, device=GPU), normal(128, 256).bfloat16()
    out, busy = empty(64, 128), normal(4096, 4096)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        a.copy_((busy @ busy @ busy)[:64, :256])
        ops.gemm(a, b, out=out)
        assert_near(out, a.float() @ b.float().T, 0.005)


@pytest.mark.usefixtures("ops", "hopper")
def test_threads_and_streams_share_nothing(ops):
    """Each call splits its keys, and so needs counters and partial results of its own."""
    cache, q = normal(128, 64, 1, 576).bfloat16(), normal(4, 1, 1, 16, 576).bfloat16()
    table, lengths = numbers([list(range(128))]), numbers([8000])

    def attend(index, out):
        return ops.mla(q[index], cache, table, lengths, out=out, softmax_scale=0.1)

    def repeat(index):
        with torch.cuda.stream(torch.cuda.Stream(priority=-(index % 2))):
            outs = empty(200, 1, 1, 16, 512)
            for out in outs:
                attend(index, out)
            return bool((outs == expected[index]).all())

    expected = [attend(index, empty(1, 1, 16, 512)) for index in range(4)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(repeat, range(4)))


def test_a_tensor_without_the_exchange_table_needs_a_stream_and_a_workspace(ops, katydid):
    a, b, out = normal(32, 128).bfloat16(), normal(2, 64, 128).bfloat16(), empty(32, 64)
    arguments = [OldTensor(tensor) for tensor in (a, b, numbers([1] * 32))]
    stream = torch.cuda.current_stream().cuda_stream
    with pytest.raises(katydid.InvalidRequest, match="`stream` must be given"):
        ops.grouped_gemm(*arguments, out=out)
    with pytest.raises(katydid.InvalidRequest, match="`workspace` must be given, with at least 256 bytes"):
        ops.grouped_gemm(*arguments, out=out, stream=stream)
    with pytest.raises(katydid.InvalidRequest, match="`workspace` must have at least 256 bytes"):
        ops.grouped_gemm(*arguments, out=out, stream=stream, workspace=empty(255, dtype=torch.uint8))
    ops.grouped_gemm(*arguments, out=OldTensor(out), stream=stream, workspace=empty(256, dtype=torch.uint8))
    assert_near(out, a.float() @ b[1].float().T, 0.005)


def test_parameters_are_tensors_and_no_rows_are_no_work(ops):
    b = torch.nn.Parameter(normal(64, 128).bfloat16())
    a = normal(3, 128).bfloat16()
    assert_near(ops.gemm(a, b, out=empty(3, 64)), a.float() @ b.detach().float().T, 0.005)
    assert ops.gemm(a[:0], b, out=empty(0, 64)).shape == (0, 64)


def test_wrong_torch_tensors_are_named(ops, katydid):
    a, b, out = empty(8, 128), empty(128, 128), empty(8, 128)
    for wrong in (b.cpu(), b.half(), b.T, b[0], b.to_sparse()):
        with pytest.raises(katydid.InvalidRequest, match="^`b` "):
            ops.gemm(a, wrong, out=out)
