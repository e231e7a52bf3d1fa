"""Which estimate of a unit's sensitivity makes the best plan? Each gets the same text, menu and solver.

The other tools' estimators are written here from their published formulas. It is for small dense models, and reads
one file: its first half scores, and its second half judges.
"""

import argparse
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from common import SMOLLM2, print_row, save
from quality.rows import MODELOPT_MENU
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div, linear
from transformers import AutoModelForCausalLM

from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.scoring.scores import KL, STRATEGIES, load_scores
from vllm_mixedq.planner.search.run import plan
from vllm_mixedq.schemes.names import parse_weight

ByMatrix = dict[str, float]


class Network:
    """The model in Transformers, with weights that can be moved for a while."""

    def __init__(self, source: str, samples: Tensor) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
        self.samples = samples
        units = [unit for unit in Model(source).units if unit.layer_idx is not None]
        self.units = {unit.name: [matrix.name for matrix in unit.matrices] for unit in units}
        self.layer_idxs = {matrix.name: unit.layer_idx for unit in units for matrix in unit.matrices}
        self.weights = {name: self.model.get_parameter(f"{name}.weight").requires_grad_() for name in self.layer_idxs}

    def errors(self, schemes: Mapping[str, str]) -> dict[str, Tensor]:
        weights = {name: self.weights[name].data for name in schemes}
        return {name: dequantize(quantize(w, parse_weight(schemes[name]))) - w for name, w in weights.items()}

    @contextmanager
    def moved(self, errors: Mapping[str, Tensor], share: float = 1) -> Iterator[None]:
        before = {name: self.weights[name].data for name in errors}
        for name, error in errors.items():
            self.weights[name].data = before[name] + share * error
        yield
        for name, values in before.items():
            self.weights[name].data = values

    def log_p(self, sample: Tensor) -> Tensor:
        return self.model(sample[None]).logits[0, :-1].log_softmax(-1)

    def task_loss(self, sample: Tensor) -> Tensor:
        return cross_entropy(self.log_p(sample), sample[1:])

    def kl(self, sample: Tensor, base: Tensor) -> Tensor:
        return kl_div(self.log_p(sample), base, reduction="batchmean", log_target=True)

    def gradients(self, losses: Iterator[Tensor]) -> dict[str, Tensor]:
        self.model.zero_grad()
        for loss in losses:
            loss.backward()
        return {name: weight.grad for name, weight in self.weights.items()}


def diagonal_fisher(network: Network, errors: Mapping[str, Tensor]) -> ByMatrix:
    """ModelOpt's default: each output's error times the task loss's gradient, squared."""
    totals = dict.fromkeys(errors, 0.0)

    def watch(name: str) -> Callable[..., None]:
        def after(_: object, inputs: tuple[Tensor], output: Tensor) -> None:
            def add(gradient: Tensor) -> None:
                totals[name] += (gradient * linear(inputs[0].detach(), errors[name])).square().sum().item()

            output.register_hook(add)

        return after

    with ExitStack() as hooks:
        for name in errors:
            hooks.enter_context(network.model.get_submodule(name).register_forward_hook(watch(name)))
        network.gradients(map(network.task_loss, network.samples))
    return totals


def aumann_shapley(network: Network, errors: Mapping[str, Tensor]) -> ByMatrix:
    """KL's slope along each matrix's error, at two points on the way to quantizing all. ModelOpt then fits a curve."""
    with torch.no_grad():
        bases = [network.log_p(sample) for sample in network.samples]
    totals = dict.fromkeys(errors, 0.0)
    for share in (0.25, 0.75):
        with network.moved(errors, share):
            for name, gradient in network.gradients(map(network.kl, network.samples, bases)).items():
                totals[name] += (gradient * errors[name]).sum().item()
    return totals


def absolute_first_order(network: Network, errors: Mapping[str, Tensor]) -> ByMatrix:
    """AutoRound's: each weight's error times the task loss's gradient in the quantized model, in magnitude."""
    with network.moved(errors):
        gradients = network.gradients(map(network.task_loss, network.samples))
    return {name: (gradients[name] * error).abs().sum().item() for name, error in errors.items()}


def weighted_mse(network: Network, errors: Mapping[str, Tensor]) -> ByMatrix:
    """llm-compressor's, with no data: mean squared error, by a rule for size, depth and kind."""

    def weight_of(name: str) -> float:
        return (
            math.log(errors[name].numel() + 1)
            * (1 + 0.05 * network.layer_idxs[name])
            * (1.2 if "attn" in name else 0.9)
        )

    return {name: weight_of(name) * error.square().mean().item() for name, error in errors.items()}


OTHERS = (diagonal_fisher, aumann_shapley, absolute_first_order, weighted_mse)


def write_scores(network: Network, estimator: Callable[..., ByMatrix], path: Path) -> None:
    """Put the estimator's figures in place of those in a file of scores, so that `plan` solves for them."""
    scores = load_scores(path)
    for scheme in MODELOPT_MENU.split(","):
        sensitivity = estimator(network, network.errors(dict.fromkeys(network.weights, scheme)))
        for unit, names in network.units.items():
            scores.sensitivity[unit][f"{scheme} rtn"] = max(0.0, sum(sensitivity[name] for name in names))
    scores.save(path)


@torch.no_grad()
def judge(network: Network, schemes: Mapping[str, str], samples: Tensor, bases: list[Tensor]) -> dict[str, float]:
    by_matrix = {name: schemes[unit] for unit, names in network.units.items() for name in names}
    with network.moved(network.errors(by_matrix)):
        kls = [kl.item() for kl in map(network.kl, samples, bases)]
    return {"kl": round(statistics.mean(kls), 5), "kl_se": round(statistics.stdev(kls) / len(kls) ** 0.5, 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--calibration", type=Path, required=True, help="plain text")
    parser.add_argument("--bits", nargs="+", type=float, default=[4.25, 5.0, 6.0])
    parser.add_argument("--shape", nargs=2, type=int, default=[8, 256], metavar=("WINDOWS", "LENGTH"))
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    count, length = options.shape
    text, rows = options.calibration.read_text("utf-8"), []
    with tempfile.TemporaryDirectory() as folder:
        first, second, scores = (Path(folder, name) for name in ("first.txt", "second.txt", "scores.json"))
        first.write_text(text[: len(text) // 2], "utf-8")
        second.write_text(text[len(text) // 2 :], "utf-8")
        network = Network(options.model, load_samples(Model(options.model), first, SampleSize(count, length)))
        samples = load_samples(Model(options.model), second, SampleSize(2 * count, length))
        with torch.no_grad():
            bases = [network.log_p(sample) for sample in samples]
        with_text = {"data": first, "num_calibration_samples": count, "max_seq_length": length, "scores": scores}
        for estimator in (*STRATEGIES, *OTHERS):
            name = estimator if isinstance(estimator, str) else estimator.__name__
            if callable(estimator):
                write_scores(network, estimator, scores)
            settings = with_text if estimator == KL or callable(estimator) else {"strategy": name}
            for bits in options.bits:
                whole = {"recipe": {"fused": "promote"}, "menu": MODELOPT_MENU, "measure": False}
                schemes = plan(options.model, bits=bits, target="cpu", **whole, **settings).schemes
                rows.append({"estimator": name, "budget": bits, **judge(network, schemes, samples, bases)})
                print_row(rows[-1])
    save(options.save, rows, model=options.model, shape=options.shape)


if __name__ == "__main__":
    main()
