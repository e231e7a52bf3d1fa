"""What `CudaKernel` refuses, what it chooses, and what it tells the library."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.kernels.cuda import packed
from tests.kernels.cuda.emulation import SHARED_KIB, STREAM, EmulatedCuda, cards, emulated, emulated_card, real_sm
from tests.kernels.cuda.problems import inputs_of, moved, multiply, problem
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.cuda import kernel
from vllm_mixedq.kernels.cuda.kernel import CudaKernel
from vllm_mixedq.kernels.cuda.launches import (
    EARLY_DEFAULT,
    GemmShape,
    GpuProperties,
    LaunchConfig,
    Weights,
    block_threads,
    default_launch,
    shared_bytes,
    shared_limit,
    unsplit_launches,
)
from vllm_mixedq.schemes.schema import FP8_G128, FP8_STATIC, FP8_TOKEN, INT8_TOKEN, MXFP8
from vllm_mixedq.schemes.targets import gpu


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
    (89, problem(2, 8, 256, input=INT8_TOKEN), "does not take int8_token"),
    (89, GOOD._replace(x=GOOD.x[None]), r"\[M, K\] input"),
    (89, GOOD._replace(x=GOOD.x[:1].expand(1 << 30, 256)), "sizes up to"),
    (89, GOOD._replace(x=GOOD.x[:1].expand(1 << 28, 256)), "within 64 GiB"),
    (89, GOOD._replace(x=GOOD.x[:, :128]), "cannot multiply"),
    (89, GOOD._replace(x=GOOD.x.to("meta")), "cannot run on meta"),
    (89, GOOD._replace(input=FP8_STATIC), "the input scale must be"),
    (89, GOOD._replace(bias=GOOD.bias.float()), "the bias must be"),
    (89, with_weight(scheme=MXFP8), "cannot run mxfp8.*only with fp32 scales"),
    (89, with_weight(scales=torch.ones(2, 1)), "the scales must be"),
    (89, with_weight(codes=GOOD.weight.codes.T.contiguous().T), "the codes must be"),
    (89, with_weight(codes=torch.zeros(2049, dtype=torch.uint8)[1:].view(8, 256)), "16-byte boundary"),
    (75, GOOD._replace(config=(64, 2, 1, 0)), "no config"),
    (89, GOOD._replace(config=(64, 1, 1, 0)), "no config"),
    (89, GOOD._replace(config=(128, 3, 1, 0)), "no config"),
    (89, GOOD._replace(config=(8, 4, 0, 0)), "no config"),
    (89, GOOD._replace(config=(8, 4, 1, 1)), "no config"),
    (89, GOOD._replace(config=(8,)), "no config"),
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
    monkeypatch.setattr(kernel, "open_library", lambda name: f"no {name} here")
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


def weights_of(sm):
    fp8 = [Weights(input=input) for input in inputs_of(sm)[:2]]
    return [*fp8, *(Weights(frozenset(widths)) for widths in ([2], [3, 4], [5], [8]))]


@emulated(*SHARED_KIB)
def test_python_knows_the_size_of_each_block(card):
    assert shared_limit(card.sm) == 1024 * SHARED_KIB[card.sm]
    for weights in weights_of(card.sm):
        shards = [(f"int{bits}_g32", 1) for bits in weights.widths] or [("fp8_block", 1)]
        operands = packed.prepared(card, packed.dense_layer(1, 16, shards, input=weights.input))
        for launch in unsplit_launches(card.sm, weights):
            card.kernel.multiply_mixed(operands._replace(config=tuple(launch)))
            assert card.library.emulator_last_shared_bytes() == shared_bytes(launch, weights)
            assert card.library.emulator_last_threads() == block_threads(launch, weights)


@emulated(89, 90)
def test_a_start_races_the_early_launch_from_sm90(card, monkeypatch):
    monkeypatch.setattr(kernel, "detect_target", lambda: gpu(card.sm))
    assert card.kernel.startup_configs(torch.bfloat16) == [tuple(EARLY_DEFAULT)] * (card.sm == 90)


def test_an_older_sms_ptx_has_no_wait_and_so_no_early_launch(emulated_library):
    with pytest.raises(ValueError, match="no config"):
        emulated_card(emulated_library(89), 90).kernel.multiply(GOOD._replace(config=tuple(EARLY_DEFAULT)))


@pytest.mark.parametrize("sm", [*SHARED_KIB, 87, 103, 130])
def test_the_default_is_a_launch_that_the_sm_has(sm):
    sizes = [1, 8, 9, 17, 33, 65, 8192], [1, 2112, 152064], [16, 4096, 32768]
    for *fields, sm_count, invariant in itertools.product(*sizes, weights_of(sm), (0, 64), (1, 132), (False, True)):
        shape = GemmShape(*fields)
        launch = default_launch(shape, GpuProperties(sm, sm_count, sm), invariant)
        if launch.slab_mib:
            assert shape.m == 8192 and shape.weights.widths and not shape.num_experts and not invariant
        else:
            assert launch._replace(splits=1) in unsplit_launches(sm, shape.weights)
            assert 1 <= launch.splits <= (1 if invariant or shape.num_experts else min(16, -(-shape.k // 128)))


W8A16, W8A8, W5A16 = Weights(), Weights(input=FP8_G128), Weights(frozenset([5]))


@pytest.mark.parametrize(
    ("shape", "sm", "sm_count", "expected"),
    [
        (GemmShape(1, 6144, 2560, W8A8), 89, 128, LaunchConfig(8, 4, 1, 1)),
        (GemmShape(1, 2560, 9728, W8A8), 89, 128, LaunchConfig(8, 8, 1, 1)),
        (GemmShape(1, 16384, 5120, W8A8), 121, 48, LaunchConfig(8, 4, 1, 1)),
        (GemmShape(1, 28672, 4096, W8A8), 90, 132, LaunchConfig(8, 4, 1, 0)),
        (GemmShape(1, 6144, 4096, Weights(input=FP8_TOKEN)), 90, 132, LaunchConfig(8, 4, 1, 1)),
        (GemmShape(16, 2112, 7168, Weights(input=FP8_TOKEN)), 90, 132, LaunchConfig(16, 8, 2, 0)),
        (GemmShape(32, 4096, 4096, W8A16), 80, 108, LaunchConfig(32, 3, 3, 0)),
        (GemmShape(4096, 4096, 4096, W8A8), 89, 142, LaunchConfig(128, 3, 1, 0)),
        (GemmShape(4096, 4096, 4096, W8A16), 86, 72, LaunchConfig(128, 2, 1, 0)),
        (GemmShape(4096, 4096, 4096, W8A16), 75, 40, LaunchConfig(64, 1, 1, 0)),
        (GemmShape(1, 4096, 14336, W5A16), 90, 132, LaunchConfig(8, 16)),
        (GemmShape(16, 57344, 8192, W5A16), 90, 132, LaunchConfig(16, 4, row_warps=4)),
        (GemmShape(64, 4096, 4096, W5A16), 90, 132, LaunchConfig(64, 3, 8)),
        (GemmShape(1024, 4096, 4096, W5A16), 90, 132, LaunchConfig(0, 0, slab_mib=128)),
        (GemmShape(8, 1536, 2048, W5A16, num_experts=128), 90, 132, LaunchConfig(8, 4)),
        (GemmShape(32768, 1536, 2048, W5A16, num_experts=128), 90, 132, LaunchConfig(64, 3)),
    ],
)
def test_defaults_for_real_shapes(shape, sm, sm_count, expected):
    assert default_launch(shape, GpuProperties(sm, sm_count, sm), False) == expected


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

    @pytest.mark.parametrize("card", ["real"], indirect=True)
    @pytest.mark.parametrize("m", [1, 40, 300])
    def test_a_cuda_graph_replays_mixed_shards_and_experts(card, m):
        schemes = ["int3_g64_zp", "int5_g64", "nvfp4"]
        ids = torch.arange(m) % 3
        for layer in (
            packed.dense_layer(m, 1024, [(name, 128) for name in schemes]),
            packed.experts_layer(ids, 128, 1024, schemes),
        ):
            operands = packed.prepared(card, layer)

            def run(out, operands=operands):
                routing = operands.routing and operands.routing.unsorted()
                card.kernel.multiply_mixed(operands._replace(out=out, routing=routing))
                return out

            run(operands.out)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                run(operands.out)
            operands.x.neg_()
            if operands.routing:
                operands.routing.expert_ids.add_(1).remainder_(3)
            graph.replay()
            assert torch.equal(operands.out, run(torch.empty_like(operands.out)))
