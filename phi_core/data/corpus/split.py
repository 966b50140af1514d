"""Sample training and held-out passages from a corpus of any size, in one pass.

Every choice is a function of text hashes, so all seeds and workers get the same split.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

from phi_core.data.corpus.stored import Corpus, Document
from phi_core.schemas.corpora import CorpusInfo

PASSAGE_CHARS = 3_000
LONG_DOCUMENT_CHARS = 50_000
LONG_DOCUMENT_FRACTION = 0.05
"""A document is long if it exceeds `LONG_DOCUMENT_CHARS` or this fraction of the corpus."""


@dataclass(frozen=True, slots=True)
class Passage:
    """A contiguous part of one document: the unit of sampling and of deduplication."""

    source_index: int
    """Index into `CorpusInfo.sources`."""
    split_key: float
    """Passages with equal keys go to the same split. It is the hash of the whole document, or
    of this passage if the document is long."""
    text_hash: float
    """The hash of the passage's text, uniform in [0, 1)."""
    document: Document


def _hash_to_unit_interval(text: str) -> float:
    """Hash `text` to a number in [0, 1), ignoring whitespace."""
    digest = hashlib.blake2b(b"".join(text.encode().split()), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64


def _split_text(text: str, max_characters: int) -> Iterator[str]:
    """Yield chunks of `text` that end at a paragraph, line or word boundary where possible."""
    start = 0
    while len(text) - start > max_characters:
        min_end, max_end = start + max_characters // 2, start + max_characters
        offsets = (text.rfind(separator, min_end, max_end) for separator in ("\n\n", "\n", " "))
        end = next((offset + 1 for offset in offsets if offset >= 0), max_end)
        yield text[start:end]
        start = end
    yield text[start:]


def compute_sampling_rates(info: CorpusInfo, sample_characters: int) -> list[float]:
    """Return the fraction of each source, from 0 to 1, in a sample of about `sample_characters`.

    Sources contribute in proportion to their weights, or without weights to their sizes. A source
    that is smaller than its quota is used whole, and the shortfall is divided among the others.
    """
    rates = [1.0] * len(info.sources)
    sizes = [source.characters for source in info.sources]
    weights = {
        index: source.weight or source.characters
        for index, source in enumerate(info.sources)
        if source.characters
    }
    exhaustion_order = sorted(weights, key=lambda index: sizes[index] / weights[index])
    remaining_weights = list(accumulate(weights[index] for index in reversed(exhaustion_order)))
    remaining_characters = sample_characters
    for position, index in enumerate(exhaustion_order):
        total_weight = remaining_weights.pop()
        if remaining_characters * weights[index] / total_weight < sizes[index]:
            # This source can fill its quota, so every later one in the order can too.
            for later_index in exhaustion_order[position:]:
                quota = remaining_characters * weights[later_index] / total_weight
                rates[later_index] = quota / sizes[later_index]
            break
        remaining_characters -= sizes[index]
    return rates


def sample_passages(
    corpus: Corpus, sample_characters: int, max_passage_characters: int = PASSAGE_CHARS
) -> list[Passage]:
    """Sample about `sample_characters` of deduplicated passages, or all if the corpus is smaller.

    A chat is always one passage. The result is sorted by source hash, then by `split_key`.
    """
    rates = compute_sampling_rates(corpus.info, sample_characters)
    long_threshold = min(LONG_DOCUMENT_CHARS, LONG_DOCUMENT_FRACTION * corpus.info.characters)
    passages_by_hash: dict[float, Passage] = {}
    for source_index, document in corpus:
        text = document.text
        chunks = [text] if document.is_chat else list(_split_text(text, max_passage_characters))
        shares_split_key = len(chunks) > 1 and len(text) <= long_threshold
        document_hash = _hash_to_unit_interval(text) if shares_split_key else None
        for chunk in chunks:
            text_hash = _hash_to_unit_interval(chunk)
            if text_hash < rates[source_index] and text_hash not in passages_by_hash:
                split_key = document_hash or text_hash
                passages_by_hash[text_hash] = Passage(
                    source_index, split_key, text_hash, Document(chunk, document.is_chat)
                )

    def get_sort_key(passage: Passage) -> tuple[str, float, float]:
        return corpus.info.sources[passage.source_index].hash, passage.split_key, passage.text_hash

    return sorted(passages_by_hash.values(), key=get_sort_key)


def split_passages(
    passages: list[Passage], heldout_fraction: float
) -> tuple[list[Passage], list[Passage]]:
    """Split the result of `sample_passages` into training and held-out passages.

    About `heldout_fraction` of each source's characters are held out.
    """
    train: list[Passage] = []
    heldout: list[Passage] = []
    heldout_deficit = 0.0  # In characters. Carrying the rounding error keeps the fraction accurate.
    for _, group in groupby(passages, key=lambda passage: passage.split_key):
        group_passages = list(group)
        group_characters = sum(len(passage.document.text) for passage in group_passages)
        heldout_deficit += heldout_fraction * group_characters
        if heldout_deficit >= group_characters / 2:
            heldout += group_passages
            heldout_deficit -= group_characters
        else:
            train += group_passages
    return train, heldout
