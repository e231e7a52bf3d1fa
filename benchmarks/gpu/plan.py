"""What the report runs: its layers, their batch sizes, and the kernels that each meets. No torch here."""

from typing import NamedTuple

CUDA_EARLY = "cuda early"
"""The `cuda` kernel as a programmatic dependent launch."""
OURS = ("triton", "cuda", CUDA_EARLY)
UNQUANTIZED = "16-bit"
BASELINES = ("humming", "scaled_mm", "tinygemm", "stock")
"""`stock` is whichever kernel vLLM would choose."""
NEVER_TIMED = {"gemlite": "nothing here calls it; it takes only 1, 2, 4 and 8 bits, which other baselines cover"}


class Layer(NamedTuple):
    """A dense weight, or a whole layer of experts: then `rows` is the hidden size and `cols` an expert's inner one."""

    weight: str
    """A scheme, or those of Q, K and V with `+` between."""
    rows: int
    cols: int
    input: str = "auto"
    experts: int = 0
    top_k: int = 0

    @property
    def shape(self) -> str:
        return f"{self.experts}x" * bool(self.experts) + f"{self.rows}x{self.cols}"

    def __str__(self) -> str:
        return f"{self.weight} {self.shape}" + ("" if self.input == "auto" else f" with input {self.input}")


class Run(NamedTuple):
    layer: Layer
    kernel: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.kernel}, {self.layer}, M={self.tokens}"


class Plan(NamedTuple):
    dense: list[Run]
    experts: list[Run]
    stress: list[Run]
    stress_launches: int
    sanitize: list[Run]
    tests: list[str]
    """Arguments for pytest."""
    model: dict[str, int]
    """The sizes of the random model that is planned, quantized and evaluated."""

    @property
    def runs(self) -> list[Run]:
        return [*self.stress, *self.dense, *self.experts, *self.sanitize]


def _timed(layers: list[Layer], batches: tuple[int, ...]) -> list[Run]:
    """Return every kernel at every batch size. 16 bits are timed once for each shape."""
    runs, shapes = [], set()
    for layer in layers:
        kernels = [*[UNQUANTIZED] * (layer.shape not in shapes), "triton", "cuda", *BASELINES]
        shapes.add(layer.shape)
        runs += [Run(layer, kernel, tokens) for kernel in kernels for tokens in batches]
    return runs


# Odd widths go first: a plan uses them most, and only Humming runs them besides.
_WEIGHTS = ("int5_g64_zp", "int3_g64_zp", "int6_g64_zp", "int4_g64_zp", "int4_g128", "fp8_block", "fp8_channel")
_BATCHES = (1, 16, 64, 256, 1024, 4096)
_QKV = "int3_g64+int6_g64+int5_g64"
# With the decoded weight in registers, ptxas before 13.3 made each of these overwrite those of a running `wgmma`.
_STRESSED = ("int3_g64_zp", "int5_g64", "int5_g64_zp", "int6_g64_zp", "int4_g32_zp", "int4_g64_zp", "int4_g128_zp")
_STRESSED += ("int8_g64_zp", "fp8_channel")

FULL = Plan(
    dense=[
        *_timed([Layer(weight, rows, 4096) for weight in _WEIGHTS for rows in (4096, 28672)], _BATCHES),
        *(Run(Layer(_QKV, 6144, 4096), kernel, tokens) for kernel in ("cuda", "humming") for tokens in _BATCHES),
        *(Run(Layer(weight, 4096, 4096), CUDA_EARLY, m) for weight in ("int5_g64_zp", "fp8_block") for m in (1, 16)),
    ],
    experts=_timed(
        [Layer(weight, 2048, 768, experts=128, top_k=8) for weight in ("int5_g64_zp", "fp8_block")], _BATCHES
    ),
    stress=[
        *(Run(Layer(weight, 4096, 4096, "none"), "triton", 4096) for weight in _STRESSED),
        *(Run(Layer(weight, 4096, 4096, "none"), "triton", 64) for weight in ("int4_g64_zp", "int5_g64_zp")),
        *(Run(Layer(_QKV, 6144, 4096), "cuda", tokens) for tokens in (1, 16, 64, 1024)),
        Run(Layer("int5_g64_zp", 4096, 4096), CUDA_EARLY, 1),
        Run(Layer("int5_g64_zp", 512, 256, experts=32, top_k=4), "cuda", 256),
    ],
    stress_launches=200,
    # No size fills its last tile. The smaller batch of each pair splits K, streams, or is not sorted.
    sanitize=[
        Run(Layer("int5_g64_zp", 200, 1088), "triton", 3),
        Run(Layer("int5_g64_zp", 200, 1088), "triton", 70),
        Run(Layer("fp8_block", 200, 1040), "triton", 70),
        Run(Layer("fp8_block", 200, 1040), "cuda", 3),
        Run(Layer("fp8_block", 200, 1040), "cuda", 70),
        *(Run(Layer(_QKV, 204, 1088), "cuda", tokens) for tokens in (3, 70, 300)),
        Run(Layer("nvfp4", 192, 192, experts=5, top_k=2), "cuda", 30),
        Run(Layer("int4_g64_zp", 192, 192, experts=5, top_k=2), "triton", 3),
        Run(Layer("int4_g64_zp", 192, 192, experts=5, top_k=2), "triton", 150),
    ],
    # The CUDA tests go first: they compile nothing, so a deadline cuts only into those for Triton.
    tests=["tests/kernels/cuda", "tests/kernels/triton"],
    model={"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 2, "num_attention_heads": 8},
)

REHEARSAL = Plan(
    dense=_timed([Layer("int4_g64_zp", 128, 128), Layer("fp8_block", 128, 128)], (1, 16)),
    experts=_timed([Layer("int5_g64_zp", 128, 128, experts=2, top_k=1)], (1,)),
    stress=[Run(Layer("int5_g64_zp", 64, 128, "none"), "triton", 64)],
    stress_launches=2,
    sanitize=[Run(Layer("int5_g64_zp", 40, 192), "triton", 3)],
    tests=["tests/kernels/triton/test_gemm.py::test_a_static_scale_saturates"],
    model={"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2},
)
"""Sizes for a CPU, where Triton's interpreter stands in for SM90. It proves the report's own code, and no speed."""
