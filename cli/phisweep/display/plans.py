"""The output of `phisweep sweep --dry-run`."""

from phi_core.schemas.dry_run import DryRun
from phisweep.display.terminal import print_stdout, print_table


def _format_gib(byte_count: int) -> str:
    return f"{byte_count / 2**30:.2f} GiB"


def _format_layer_range(layer_indices: list[int]) -> str:
    first, last = layer_indices[0], layer_indices[-1]
    return str(first) if first == last else f"{first}-{last}"


def print_dry_run(dry_run: DryRun) -> None:
    plan = dry_run.plan
    print_stdout(
        f"{dry_run.model} in {dry_run.precision} on {dry_run.device}: {plan.steps:,} fine-tuning "
        f"steps of {plan.batch_tokens:,} tokens at each layer, from {plan.train_tokens:,} tokens "
        "of the corpus."
    )
    rows = [
        (
            _format_layer_range(group.layers),
            len(group.layers),
            f"{group.micro_batch_tokens:,}",
            _format_gib(group.cache_bytes),
            _format_gib(group.peak_bytes),
            f"{group.flops:.2e}",
        )
        for group in dry_run.groups
    ]
    print_table(["layers", "group size", "micro-batch", "cache", "peak memory", "FLOPs"], rows)
    print_stdout(
        f"Peak memory: {_format_gib(dry_run.peak_bytes)} of {_format_gib(dry_run.available_bytes)} "
        f"available. The weights take {_format_gib(dry_run.weight_bytes)}."
    )
    print_stdout(f"Training: {dry_run.tokens:,} tokens and {dry_run.flops:.2e} FLOPs in all.")
    if not dry_run.fits:
        print_stdout(
            "It does not fit. Use --precision bf16, a larger device, or `--device spread`."
        )
