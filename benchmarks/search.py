"""Compare the bands and the cost of `layers="auto"` with those of a sweep of every layer.

A layer's result does not depend on which other layers are trained, so the search is replayed on the
full sweep's results. Both costs include the full preparation time.
"""

import phi_core
from benchmarks.common import SMALL_MODEL, build_argument_parser, print_result
from phi_core.schemas.sweep_results import LayerResult
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.bands import select_next_layers, summarize_layers


def print_layer_result(result: LayerResult) -> None:
    print_result(
        **result.model_dump(include={"layer", "verdict", "seconds", "objective", "loss_delta"})
    )


def replay_search(spec: SweepSpec, all_results: list[LayerResult], prepare_seconds: float) -> None:
    """Print the search's bands and relative cost. `all_results` is indexed by layer."""
    search_spec = spec.model_copy(update={"layers": "auto"})
    search_results: list[LayerResult] = []
    while layer_indices := select_next_layers(search_spec, len(all_results), search_results):
        search_results += [all_results[layer_index] for layer_index in layer_indices]
    search_seconds = prepare_seconds + sum(result.seconds for result in search_results)
    full_seconds = prepare_seconds + sum(result.seconds for result in all_results)
    print_result(
        full_bands=summarize_layers(all_results).bands,
        auto_bands=summarize_layers(search_results).bands,
        auto_depths=[result.layer for result in search_results],
        share_of_cost=search_seconds / full_seconds,
    )


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--budget", default="quick")
    options = parser.parse_args()
    full_sweep = phi_core.sweep(
        options.model, options.corpus, budget=options.budget, on_layer=print_layer_result
    ).result
    replay_search(full_sweep.spec, full_sweep.layers, full_sweep.provenance.prepare_seconds)


if __name__ == "__main__":
    main()
