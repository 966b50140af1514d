"""Measure whether a text's percentile depends on its length.

Trains one layer, then scores prefixes of corpus windows that the sweep did not use. These are
in-distribution, so their percentiles should be uniformly distributed at every length.
"""

import numpy as np

from benchmarks.common import build_argument_parser, print_result
from phi_core import read_corpus
from phi_core.data.windows import draw_windows
from phi_core.models.loading import ModelLoader
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner

WINDOW_COUNT = 192
PREFIX_LENGTHS = (8, 32, 128, 255)
QUARTILES = (25, 50, 75)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--layer", type=int, default=6)
    parser.add_argument("--budget", default="quick")
    options = parser.parse_args()
    spec = SweepSpec(model=options.model, layers=[options.layer], budget=options.budget)
    model = ModelLoader().load(spec.model)
    corpus = read_corpus(*options.corpus)
    runner = SweepRunner(spec, model, corpus)
    result, instrument = runner.train(options.layer)
    print_result(verdict=result.verdict, objective=result.objective)
    plan = runner.plan
    used_windows = runner.windows + runner.evaluation_set.windows
    _, candidate_windows = draw_windows(
        corpus, model.tokenizer, plan.context, plan.train_tokens, WINDOW_COUNT
    )
    unused_windows = [window for window in candidate_windows if window not in used_windows]
    full_window_means = instrument.heldout_table.mean(1)
    for length in PREFIX_LENGTHS:
        prefixes = [window[:length] for window in unused_windows]
        texts = model.tokenizer.hf_tokenizer.batch_decode(prefixes)
        scores = instrument.score(texts, allow_flagged=True, tokens=False)
        full_window_percentiles = [
            100 * np.less(full_window_means, score.phi).mean() for score in scores
        ]
        print_result(
            tokens=length,
            texts=len(texts),
            quartiles=np.percentile([score.percentile for score in scores], QUARTILES).tolist(),
            against_whole_windows=np.percentile(full_window_percentiles, QUARTILES).tolist(),
        )


if __name__ == "__main__":
    main()
