"""Round and write a model's layers in turn, saving after each what a stopped run needs to go on."""

from torch import Tensor

from vllm_mixedq.planner.export.calibration.calibrator import CalibrationSettings, Calibrator
from vllm_mixedq.planner.export.folder.output_folder import OutputFolder
from vllm_mixedq.planner.export.rounding import RoundedLayer, Trouble, round_the_rest, to_round
from vllm_mixedq.planner.export.writer import CheckpointWriter
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.units import MatrixPlans
from vllm_mixedq.utils.messages import Messages
from vllm_mixedq.utils.progress import progress_bar


def write_layers(
    model: Model,
    plans: MatrixPlans,
    tokens: Tensor | None,
    settings: CalibrationSettings,
    out: OutputFolder,
    messages: Messages,
) -> None:
    """Round and write each layer that an earlier run has not, and last of all what is outside the layers."""
    steps = [*range(len(model.layers) + model.num_draft_layers), None]
    first, saved, writer = out.progress.steps_done, out.progress.state, CheckpointWriter(model, plans, out)
    writer.replaced.update(saved.get("replaced", ()))
    troubles: dict[str, list[str]] = saved.get("troubles", {})
    num_folds, calibrator = saved.get("num_folds", 0), None
    if first:
        messages.say(f"resuming, with {max(0, len(model.layers) - first)} decoder layers left")
    if tokens is not None and first < len(model.layers):
        calibrator = Calibrator(model, plans, tokens, out.progress.scratch_folder, settings)
        if first:
            calibrator.restore(saved.pop("calibrator"))
    matrices = [to_round(tuple(m for unit in model.units_in(step) for m in unit.matrices), plans) for step in steps]
    total = sum(matrix.rows * matrix.cols for own in matrices[first:] for matrix in own)
    with progress_bar("Quantizing", unit=" weights", total=total, delay=2) as bar:
        for layer_idx, own in zip(steps[first:], matrices[first:], strict=True):
            done = RoundedLayer(on_rounded=bar.update)
            if calibrator is not None and layer_idx is not None:
                calibrator.advance(layer_idx, done)
                done.note(Trouble.UNREACHED, (m for m in own if plans[m][0].is_gptq and m not in done.weights))
                calibrator = calibrator if layer_idx + 1 < len(model.layers) else None
            round_the_rest(model, layer_idx, plans, done)
            writer.add(layer_idx, done)
            num_folds += done.num_folds
            for trouble, names in done.troubles.items():
                troubles.setdefault(trouble.name, []).extend(names)
            if layer_idx is None:
                writer.add_the_rest()
            state = {"replaced": list(writer.replaced), "troubles": troubles, "num_folds": num_folds}
            out.end_step(state | {"calibrator": calibrator.state() if calibrator else {}})
    messages.warn(*(trouble.warning(troubles[trouble.name]) for trouble in Trouble if troubles.get(trouble.name)))
    if settings.fold and not num_folds:
        messages.warn(
            "--fold did nothing: it needs an integer layer with 16-bit activations that alone reads a plain norm, "
            "or a quantized up projection."
        )
