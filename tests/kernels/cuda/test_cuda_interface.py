"""What `CudaKernel` refuses, what it chooses, and what it tells the library."""

import itertools
from dataclasses import replace

import pytest
import torch

from benchmarks.cuda_resources import Compiled
from tests.kernels.cuda.emulation import SHARED_KIB, STREAM, EmulatedCuda, cards, emulated_card, real_sm
from tests.kernels.cuda.problems import inputs_of, moved, multiply, problem
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels import cuda
from vllm_mixedq.kernels.cuda import CudaKernel, Gpu, Launch, Shape, default_launch, shared_limit, unsplit_launches
from vllm_mixedq.schemes.schema import FP8_G128, FP8_STATIC, FP8_TOKEN, INT8_TOKEN, MXFP8


def emulated(*sms):
    return pytest.mark.parametrize("card", sms, indirect=True)


def with_weight(**changes):
    operands = problem(2, 8, 256)
    return operands._replace(weight=replace(operands.weight, **changes))


GOOD = problem(2, 8, 256)
REFUSED = [
    (75, problem(2, 8, 256, torch.bfloat16), "SM75 has no bf16"),
    (86, problem(2, 8, 256, input=FP8_TOKEN), "SM86 has no FP8"),
    (89, problem(2, 8, 256, torch.float32), "bf16 or fp16"),
    (89, problem(2, 8, 24), "multiple of 16"),
    (89, problem(2, 8, 256, block=(128, 64)), "128 wide or as wide as K"),
    (89, problem(2, 8, 256, input=INT8_TOKEN), "not int8_token"),
    (89, GOOD._replace(x=GOOD.x[None]), r"\[M, K\] input"),
    (89, GOOD._replace(x=GOOD.x[:1].expand(1 << 30, 256)), "sizes up to"),
    (89, GOOD._replace(x=GOOD.x[:, :128]), "cannot multiply"),
    (89, GOOD._replace(x=GOOD.x.to("meta")), "cannot run on meta"),
    (89, GOOD._replace(input=FP8_STATIC), "the input scale must be"),
    (89, GOOD._replace(bias=GOOD.bias.float()), "the bias must be"),
    (89, with_weight(scheme=MXFP8), "not mxfp8"),
    (89, with_weight(scales=torch.ones(2, 1)), "the scales must be"),
    (89, with_weight(codes=GOOD.weight.codes.T.contiguous().T), "the codes must be"),
    (89, with_weight(codes=torch.zeros(2049, dtype=torch.uint8)[1:].view(8, 256)), "16-byte boundary"),
    (75, GOOD._replace(config=(64, 2, 1, 0)), "no config"),
    (89, GOOD._replace(config=(64, 1, 1, 0)), "no config"),
    (89, GOOD._replace(config=(128, 3, 1, 0)), "no config"),
    (89, GOOD._replace(config=(8, 4, 0, 0)), "no config"),
    (89, GOOD._replace(config=(8, 4, 1, 1)), "no config"),
    (89, GOOD._replace(config=(8, 4)), "no config"),
]


@pytest.mark.parametrize(("card", "operands", "message"), REFUSED, indirect=["card"])
def test_bad_operands_raise_before_any_launch(card, operands, message):
    launches = card.library.emulator_launch_count()
    with pytest.raises(ValueError, match=message):
        card.kernel.multiply(operands)
    assert card.library.emulator_launch_count() == launches


def test_a_library_for_another_sm_names_the_fix(emulated_library):
    with pytest.raises(ValueError, match=r"not built for SM86.*TORCH_CUDA_ARCH_LIST=8\.6"):
        emulated_card(emulated_library(75), 86).kernel.multiply(GOOD)


def test_a_missing_library_gives_its_reason(monkeypatch):
    monkeypatch.setattr(cuda, "open_library", lambda name: f"no {name} here")
    with pytest.raises(UnsupportedError, match="missing: no cuda here"):
        CudaKernel()


@emulated(90)
def test_a_failed_launch_raises(card, monkeypatch):
    device = EmulatedCuda.device
    monkeypatch.setattr(EmulatedCuda, "device", lambda self, to: device(EmulatedCuda(self.library, 86, 8), to))
    with pytest.raises(RuntimeError, match="did not launch: too much shared memory"):
        multiply(card, GOOD, (128, 4, 1, 0))


@cards(89)
def test_an_empty_batch(card):
    operands = moved(problem(0, 8, 256, input=FP8_G128), card.device)
    assert card.kernel.multiply(operands).shape == (0, 8)
    assert [each.shape for each in card.kernel.quantize_input(operands.x, FP8_G128)] == [(0, 256), (0, 2)]


@emulated(89)
def test_decoding_takes_one_launch_on_the_current_stream(card):
    launches = card.library.emulator_launch_count()
    card.kernel.multiply(problem(1, 256, 512, input=FP8_G128))
    assert card.library.emulator_launch_count() == launches + 1
    assert card.library.emulator_last_stream() == STREAM


@emulated(*SHARED_KIB)
def test_python_knows_the_size_of_each_block(card):
    assert shared_limit(card.sm) == 1024 * SHARED_KIB[card.sm]
    for input in inputs_of(card.sm)[:2]:
        for launch in unsplit_launches(card.sm, input is not None):
            multiply(card, problem(1, 1, 16, input=input), tuple(launch))
            function = "tiled_gemm" if launch.tokens > 16 else "streaming_gemm"
            described = Compiled(function, ("Fp8" if input else "Fp16",), launch.tokens, 0, 0, [], [])
            assert card.library.emulator_last_shared_bytes() == described.shared_bytes(launch)
            assert card.library.emulator_last_threads() == described.threads(launch)


@pytest.mark.parametrize("sm", [*SHARED_KIB, 87, 103, 130])
def test_the_default_is_a_launch_that_the_sm_has(sm):
    sizes = [1, 8, 9, 17, 33, 65, 8192], [1, 2112, 152064], [16, 4096, 32768]
    for m, n, k, input, sm_count, invariant in itertools.product(*sizes, inputs_of(sm), (1, 132), (False, True)):
        launch = default_launch(Shape(m, n, k, input), Gpu(sm, sm_count), invariant)
        assert launch._replace(splits=1) in unsplit_launches(sm, input is not None)
        assert 1 <= launch.splits <= (1 if invariant else min(16, -(-k // 128)))


@pytest.mark.parametrize(
    ("shape", "gpu", "expected"),
    [
        (Shape(1, 6144, 2560, FP8_G128), Gpu(89, 128), Launch(8, 4, 1, 1)),
        (Shape(1, 2560, 9728, FP8_G128), Gpu(89, 128), Launch(8, 8, 1, 1)),
        (Shape(1, 16384, 5120, FP8_G128), Gpu(121, 48), Launch(8, 4, 1, 1)),
        (Shape(1, 28672, 4096, FP8_G128), Gpu(90, 132), Launch(8, 4, 1, 0)),
        (Shape(16, 2112, 7168, FP8_TOKEN), Gpu(90, 132), Launch(16, 8, 2, 0)),
        (Shape(32, 4096, 4096, None), Gpu(80, 108), Launch(32, 3, 3, 0)),
        (Shape(4096, 4096, 4096, FP8_G128), Gpu(89, 142), Launch(128, 3, 1, 0)),
        (Shape(4096, 4096, 4096, None), Gpu(86, 72), Launch(128, 2, 1, 0)),
        (Shape(4096, 4096, 4096, None), Gpu(75, 40), Launch(64, 1, 1, 0)),
    ],
)
def test_defaults_for_real_shapes(shape, gpu, expected):
    assert default_launch(shape, gpu, False) == expected


if torch.cuda.is_available() and torch.version.cuda:

    @pytest.mark.parametrize("card", ["real"], indirect=True)
    @pytest.mark.parametrize("m", [1, 200])
    def test_a_cuda_graph_replays_it(card, m):
        operands = moved(problem(m, 256, 4096, input=inputs_of(real_sm())[-1]), "cuda")
        card.kernel.multiply(operands)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = card.kernel.multiply(operands)
        operands.x.neg_()
        graph.replay()
        assert torch.equal(captured, card.kernel.multiply(operands))
