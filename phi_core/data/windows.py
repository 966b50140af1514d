"""Sample training and held-out token windows from a corpus."""

from collections.abc import Sequence, Sized

from phi_core.data.batches import Window
from phi_core.data.corpus.split import (
    PASSAGE_CHARS,
    Passage,
    compute_sampling_rates,
    sample_passages,
    split_passages,
)
from phi_core.data.corpus.stored import Corpus
from phi_core.data.mixture import SourceWindow, interleave_by_size, interleave_by_weight
from phi_core.data.tokenizer import TextTokenizer
from phi_core.errors import InputError
from phi_core.schemas.corpora import CorpusInfo
from phi_core.schemas.sweep_specs import MIN_HELDOUT_WINDOWS

MIN_WINDOW_TOKENS = 4
MIN_TRAIN_WINDOWS = 64
CHARS_PER_TOKEN = 7
"""Sizes the first sample. It is an overestimate, so that a second sample is seldom needed."""
FALLBACK_HELDOUT_FRACTION = 0.35
"""Used when the fraction derived from the budget leaves a split with too few windows."""
_GOLDEN_RATIO_CONJUGATE = 0.618034


def take_window_prefix(windows: Sequence[Window], min_tokens: int) -> list[Window]:
    """Return the shortest prefix of `windows` with at least `min_tokens` tokens, or all of them."""
    token_count = 0
    for window_count, window in enumerate(windows, 1):
        token_count += len(window)
        if token_count >= min_tokens:
            return list(windows[:window_count])
    return list(windows)


def _tokenize_passages(
    passages: Sequence[Passage], tokenizer: TextTokenizer, window_tokens: int
) -> list[SourceWindow]:
    """Return the windows of `passages`, in a pseudo-random order derived from their hashes."""
    keyed_windows = []
    passage_ids = tokenizer.encode_documents([passage.document for passage in passages])
    for passage, ids in zip(passages, passage_ids, strict=True):
        # Sampling selects small hashes, so only their low-order digits are uniform in [0, 1).
        passage_offset = passage.text_hash * 1e6
        window_starts = range(0, len(ids) - MIN_WINDOW_TOKENS + 1, window_tokens)
        for window_index, start in enumerate(window_starts):
            # A golden-ratio step distributes one passage's windows evenly over [0, 1).
            sort_key = (passage_offset + window_index * _GOLDEN_RATIO_CONJUGATE) % 1
            window = SourceWindow(ids[start : start + window_tokens], passage.source_index)
            keyed_windows.append((sort_key, window))
    return [window for _, window in sorted(keyed_windows)]


def _get_token_ids(windows: Sequence[SourceWindow]) -> list[Window]:
    return [window for window, _ in windows]


def _is_weighted(info: CorpusInfo) -> bool:
    return info.sources[0].weight is not None


def _has_minimum_windows(train: Sized, heldout: Sized) -> bool:
    return len(train) >= MIN_TRAIN_WINDOWS and len(heldout) >= MIN_HELDOUT_WINDOWS


def _sample_windows(
    corpus: Corpus,
    tokenizer: TextTokenizer,
    context: int,
    sample_characters: int,
    heldout_fraction: float,
) -> tuple[list[SourceWindow], list[SourceWindow]]:
    """Return all training and held-out windows of one sample of about `sample_characters`."""
    info = corpus.info
    # Passages grow with `context`, so that each contains several full-length windows.
    passage_characters = max(PASSAGE_CHARS, PASSAGE_CHARS * context // 256)
    passages = sample_passages(corpus, sample_characters, passage_characters)
    sampling_rates = compute_sampling_rates(info, sample_characters)

    def build_windows(split: list[Passage], split_fraction: float) -> list[SourceWindow]:
        windows = _tokenize_passages(split, tokenizer, context - 1)
        if _is_weighted(info):
            return interleave_by_weight(windows, split, info, sampling_rates, split_fraction)
        return interleave_by_size(windows, info)

    for fraction in (heldout_fraction, FALLBACK_HELDOUT_FRACTION):
        train_passages, heldout_passages = split_passages(passages, fraction)
        train = build_windows(train_passages, 1 - fraction)
        train_sequences = set(map(tuple, _get_token_ids(train)))
        heldout = [
            candidate
            for candidate in build_windows(heldout_passages, fraction)
            if tuple(candidate.window) not in train_sequences
        ]
        if _has_minimum_windows(train, heldout):
            break
    return train, heldout


def draw_windows(
    corpus: Corpus, tokenizer: TextTokenizer, context: int, train_tokens: int, heldout_windows: int
) -> tuple[list[Window], list[Window]]:
    """Draw training and held-out windows of up to `context - 1` tokens.

    The result has `train_tokens` training tokens and `heldout_windows` held-out windows, or fewer
    only if the whole corpus has fewer. Weights choose among the sources and never reduce these
    amounts: where a source is exhausted, the others supply the rest.

    Raises:
        InputError: The whole corpus gives fewer than `MIN_TRAIN_WINDOWS` training windows or
            `MIN_HELDOUT_WINDOWS` held-out windows.
    """
    heldout_tokens = heldout_windows * context
    heldout_fraction = max(0.2, min(0.5, heldout_tokens / (train_tokens + heldout_tokens)))
    sample_characters = CHARS_PER_TOKEN * (train_tokens + heldout_tokens)
    while True:
        train, heldout = _sample_windows(
            corpus, tokenizer, context, sample_characters, heldout_fraction
        )
        is_sufficient = (
            _has_minimum_windows(train, heldout)
            and sum(map(len, _get_token_ids(train))) >= train_tokens
            and len(heldout) >= heldout_windows
        )
        if is_sufficient or sample_characters >= corpus.info.characters:
            break
        sample_characters *= 2
    if not _has_minimum_windows(train, heldout):
        raise InputError(
            f"The corpus is too small: without duplicates it gives {len(train)} training and "
            f"{len(heldout)} held-out windows of up to {context} tokens, and a sweep needs "
            f"{MIN_TRAIN_WINDOWS} and {MIN_HELDOUT_WINDOWS}. Add text, or shorten `context`."
        )
    train_window_count = len(take_window_prefix(_get_token_ids(train), train_tokens))
    train = train[:train_window_count]
    heldout = heldout[:heldout_windows]
    if _is_weighted(corpus.info):
        # Statistics and evaluation use prefixes, which must not oversample an exhausted source.
        train = interleave_by_size(train, corpus.info)
        heldout = interleave_by_size(heldout, corpus.info)
    return _get_token_ids(train), _get_token_ids(heldout)
