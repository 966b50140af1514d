"""Measure time and memory for one layer, on a text and on a text ten times as long.

Both texts fit the token budget. Only the longer one exceeds the default --cache-bytes.
"""

from pathlib import Path

from benchmarks.common import (
    SMALL_MODEL,
    build_argument_parser,
    measure_peak_host_gb,
    print_result,
    time_call,
)
from phi_core import Corpus
from phi_core.models.loading import LoadedModel, ModelLoader
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner


def measure_training(model: LoadedModel, layer: int, text: str, cache_bytes: int) -> None:
    spec = SweepSpec(model=model.info.name, layers=[layer], context=64)
    corpus = Corpus.from_texts([text])
    runner, setup_seconds = time_call(
        lambda: SweepRunner(spec, model, corpus, cache_bytes=cache_bytes)
    )
    _, training_seconds = time_call(lambda: runner.train(layer))
    seconds = setup_seconds + training_seconds
    print_result(
        tokens=runner.plan.train_tokens,
        steps=runner.plan.steps,
        seconds=seconds,
        ms_per_step=1000 * seconds / runner.plan.steps,
        cached_mb=(runner.training_cache.used_bytes + runner.evaluation_cache.used_bytes) / 1e6,
        peak_gb=measure_peak_host_gb(),
    )


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--layer", type=int, default=28)
    parser.add_argument("--characters", type=int, default=55_000)
    parser.add_argument("--cache-bytes", type=int, default=150_000_000)
    options = parser.parse_args()
    model = ModelLoader().load(options.model)
    text = options.book.read_text(encoding="utf-8")
    for scale in (1, 10):
        measure_training(
            model, options.layer, text[: scale * options.characters], options.cache_bytes
        )


if __name__ == "__main__":
    main()
