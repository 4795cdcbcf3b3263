import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch_rig import GPU, NAN, assert_near, empty, normal, numbers, torch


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


@pytest.fixture
def own_stream(ops):
    """Earlier tests may have used up the graphs that the default stream keeps."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


@pytest.mark.usefixtures("own_stream")
@pytest.mark.parametrize(("k", "most_rows"), [(256, 448), (8192, 112)])
def test_waiting_calls_keep_their_own_arguments(ops, k, most_rows):
    """The calls differ in their tensors and grids, and all are queued before the first one runs.

    A long `k` is split among the blocks of a cluster.
    """
    b = normal(4, 256, k).bfloat16()
    inputs = [normal(most_rows // 7 * (1 + index % 7), k).bfloat16() for index in range(100)]
    groups = [numbers([index % 4] * len(a)) for index, a in enumerate(inputs)]
    outs, awake = [empty(len(a), 256) for a in inputs], torch.cuda.Event()
    # Twice, since a kernel's first use may wait for the GPU.
    for cycles in (0, 2_000_000_000):
        for out in outs:
            out.fill_(NAN)
        torch.cuda._sleep(cycles)
        awake.record()
        for a, m_indices, out in zip(inputs, groups, outs, strict=True):
            ops.grouped_gemm(a, b, m_indices, out=out)
    assert not awake.query()
    for index, (a, out) in enumerate(zip(inputs, outs, strict=True)):
        assert_near(out, a.float() @ b[index % 4].float().T, 0.005)


@pytest.mark.usefixtures("own_stream", "hopper")
def test_a_call_equals_its_recording_whatever_batches_came_before(repository):
    """A recording launches each kernel afresh, where a plain call reuses the launches of an earlier one."""
    calls = runpy.run_path(str(repository / "bench/ops_host_time.py"))["calls"]
    for batch in (1, 2, 5, 16, 40, 150, 3):
        for name, call in calls(batch).items():
            if name in ("empty kernel", "quantize"):
                continue
            out, graph = call.keywords["out"].zero_(), torch.cuda.CUDAGraph()
            plain = call().clone()
            with torch.cuda.graph(graph):
                call()
            out.zero_()
            graph.replay()
            assert plain.any() and torch.equal(plain, out), (name, batch)


@pytest.mark.usefixtures("ops", "hopper")
@pytest.mark.parametrize("streams", [1, 4, 12])
def test_threads_and_streams_do_not_disturb_each_other(ops, streams):
    """Each call splits its keys, and so needs counters and partial results of its own.

    Twelve streams are more than may keep a workspace.
    """
    pool = [torch.cuda.Stream(priority=-(index % 2)) for index in range(streams)]
    cache, q = normal(128, 64, 1, 576).bfloat16(), normal(12, 1, 1, 16, 576).bfloat16()
    table, lengths = numbers([list(range(128))]), numbers([8000])

    def attend(index, out):
        return ops.mla(q[index], cache, table, lengths, out=out, softmax_scale=0.1)

    def repeat(index):
        with torch.cuda.stream(pool[index % streams]):
            outs = empty(200, 1, 1, 16, 512)
            for out in outs:
                attend(index, out)
            return bool((outs == expected[index]).all())

    expected = [attend(index, empty(1, 1, 16, 512)) for index in range(12)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(repeat, range(12)))


FIRST_CALL = """
import sys, threading, torch
sys.path[:] = {path!r}
from katydid import ops

a, b = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in [(32, 128), (2, 64, 128)])
m_indices, out, count = a[:, 0].int(), torch.zeros_like(a[:, :64]), torch.zeros(1, device="cuda")
stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

def multiply():
    with torch.cuda.stream(stream):
        ops.grouped_gemm(a, b, m_indices, out=out)

ops.grouped_gemm(a, b, m_indices, out=out).zero_()
with torch.cuda.graph(graph):
    count += 1
    thread = threading.Thread(target=multiply)
    thread.start()
    thread.join()
graph.replay()
torch.cuda.synchronize()
print(count.item(), out.min().item())
"""


@pytest.mark.usefixtures("ops")
def test_a_streams_first_call_spares_a_graph_that_another_thread_is_recording():
    """In a process of its own, where the stream can still have memory kept for it."""
    script = FIRST_CALL.format(path=sys.path)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["1.0", "128.0"] and "longer" not in result.stderr, result.stderr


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
