"""Time scoring against a plain forward pass with loss, on the same tokens and precision."""

from collections.abc import Iterator
from functools import partial

import torch
import transformers

from benchmarks.common import build_argument_parser, measure_peak_host_gb, print_result, time_call
from phi_core import Instrument
from phi_core.data.corpus.readers import read_texts

ROUND_COUNT = 4


@torch.no_grad()
def run_baseline(model: transformers.PreTrainedModel, token_ids: list[int], context: int) -> None:
    """Compute the loss of `token_ids` packed into rows of `context`, without padding or overlap."""
    packed_length = len(token_ids) // context * context
    rows = torch.tensor(token_ids[:packed_length]).view(-1, context).to(model.device)
    batch_size = 2 if model.device.type == "cpu" else 32
    for batch in rows.split(batch_size):
        model(input_ids=batch, labels=batch, use_cache=False).loss.item()


def take_texts(
    texts: Iterator[str], instrument: Instrument, min_token_count: float
) -> tuple[list[str], list[int]]:
    """Consume `texts` until `min_token_count` is reached. Return them and their token ids."""
    selected_texts: list[str] = []
    token_ids: list[int] = []
    while len(token_ids) < min_token_count and (text := next(texts, None)):
        selected_texts.append(text)
        token_ids += instrument.model.tokenizer.encode_texts([text])[0]
    return selected_texts, token_ids


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("instrument", help="An exported instrument's directory.")
    parser.add_argument("texts")
    parser.add_argument("--tokens", type=int, default=100_000)
    options = parser.parse_args()
    instrument = Instrument.load(options.instrument)
    hooked_model = instrument.model.hooked_model
    provenance = instrument.metadata.provenance
    baseline_model = transformers.AutoModelForCausalLM.from_pretrained(
        provenance.model.name, dtype=hooked_model.dtype
    )
    baseline_model.to(hooked_model.device)  # type: ignore[arg-type]
    texts = (record.text for record in read_texts(options.texts) if record.text)

    token_count = 0
    scoring_seconds = baseline_seconds = 0.0
    peak_gb_by_round = []
    # The two measurements alternate, so that changes in machine load affect both equally.
    for round_number in range(1, ROUND_COUNT + 1):
        target_token_count = options.tokens * round_number / ROUND_COUNT
        round_texts, token_ids = take_texts(texts, instrument, target_token_count - token_count)
        token_count += len(token_ids)
        _, seconds = time_call(
            partial(run_baseline, baseline_model, token_ids, provenance.plan.context)
        )
        baseline_seconds += seconds
        _, seconds = time_call(partial(instrument.score, round_texts, allow_flagged=True))
        scoring_seconds += seconds
        peak_gb_by_round.append(measure_peak_host_gb())
    print_result(
        tokens=token_count,
        scoring_s=scoring_seconds,
        baseline_s=baseline_seconds,
        ratio=scoring_seconds / baseline_seconds,
        peak_gb_by_round=peak_gb_by_round,
    )


if __name__ == "__main__":
    main()
