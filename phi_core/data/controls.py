"""Control text, whose PHi is compared with that of held-out text.

Shuffled and repeated windows also augment the training set. The other kinds are out of
distribution: they are generated only for evaluation.
"""

import random
from collections.abc import Sequence

from phi_core.data.automata import Automaton
from phi_core.data.batches import Window
from phi_core.data.tokenizer import TextTokenizer

CONTROL_PERIOD = 32
"""The period of the repeated control, in tokens."""
CONTROL_AUGMENTATION_RATIO = 0.1
"""The shuffled windows, and also the repeated windows, that are added per training window."""
OOD_WINDOWS_PER_KIND = 6


def shuffle_window(window: Window, rng: random.Random) -> Window:
    """Return a random permutation of the tokens of `window`."""
    return rng.sample(window, len(window))


def repeat_window_prefix(window: Window, period: int = CONTROL_PERIOD) -> Window:
    """Tile the first `period` tokens of `window` to its length.

    `period` is reduced for a short window, so that the prefix occurs at least three times.
    """
    period = max(1, min(period, len(window) // 3))
    return [window[position % period] for position in range(len(window))]


def make_control_augmentations(train_windows: Sequence[Window]) -> list[Window]:
    """Return shuffled, then repeated, copies of fixed-seed samples of `train_windows`."""
    rng = random.Random(0)
    sample_size = max(1, round(CONTROL_AUGMENTATION_RATIO * len(train_windows)))
    shuffled = [shuffle_window(window, rng) for window in rng.sample(train_windows, sample_size)]
    repeated = [
        repeat_window_prefix(window, period=rng.randint(5, 100))
        for window in rng.sample(train_windows, sample_size)
    ]
    return shuffled + repeated


def _generate_counting_text(rng: random.Random, number_count: int) -> str:
    first_number, separator = rng.randint(1, 200), rng.choice([" ", ", ", "\n"])
    return separator.join(str(first_number + offset) for offset in range(number_count))


def _generate_table_text(rng: random.Random, row_count: int) -> str:
    factor = rng.randint(2, 10)
    row_template = rng.choice(
        [
            "{factor} x {row} = {product}",
            "| {row} | {factor} | {product} |",
            "{row},item_{row},{factor},ok",
        ]
    )
    return "\n".join(
        row_template.format(factor=factor, row=row, product=factor * row)
        for row in range(1, row_count + 1)
    )


def generate_ood_controls(tokenizer: TextTokenizer, window_length: int) -> dict[str, list[Window]]:
    """Generate out-of-distribution windows of up to `window_length` tokens, with a fixed seed.

    Returns:
        `OOD_WINDOWS_PER_KIND` windows for each of the keys `random` (uniform over the non-special
        tokens), `counting` and `tables`.
    """
    rng, samples = random.Random(0), range(OOD_WINDOWS_PER_KIND)
    special_ids = set(tokenizer.hf_tokenizer.all_special_ids)
    vocabulary = range(tokenizer.hf_tokenizer.vocab_size)
    regular_ids = [token_id for token_id in vocabulary if token_id not in special_ids]
    random_windows = [rng.choices(regular_ids, k=window_length) for _ in samples]
    counting_texts = [_generate_counting_text(rng, window_length) for _ in samples]
    table_texts = [_generate_table_text(rng, window_length - 1) for _ in samples]
    return {
        "random": random_windows,
        "counting": [ids[:window_length] for ids in tokenizer.encode_texts(counting_texts)],
        "tables": [ids[:window_length] for ids in tokenizer.encode_texts(table_texts)],
    }


def generate_automaton_windows(
    tokenizer: TextTokenizer, window_length: int, automaton_count: int
) -> tuple[list[Window], list[float]]:
    """Sample up to `window_length` tokens from each of `automaton_count` fixed-seed automata.

    Returns:
        The windows, and the description length of each window's automaton in bits.
    """
    rng = random.Random("held-out automata")
    automata = [Automaton.draw(rng) for _ in range(automaton_count)]
    texts = [automaton.sample_text(rng) for automaton in automata]
    windows = [ids[:window_length] for ids in tokenizer.encode_texts(texts)]
    return windows, [automaton.description_bits for automaton in automata]
