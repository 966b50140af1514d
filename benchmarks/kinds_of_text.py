"""Compare an instrument's scores on held-out literature and code with shuffled and trivial text."""

import random

import numpy as np

from benchmarks.common import build_argument_parser, print_result
from phi_core import Instrument, read_corpus
from phi_core.data.corpus.split import sample_passages

PASSAGE_COUNT = 16
PASSAGE_CHARACTERS = 900


def read_passages(path: str) -> list[str]:
    """Return the passages of the corpus at `path`, each truncated to PASSAGE_CHARACTERS.

    Shorter passages are dropped. The order is the one in which a sweep samples them, so a sweep
    that does not exhaust the corpus never trains on the last ones.
    """
    sorted_passages = sorted(
        sample_passages(read_corpus(path), 10**6), key=lambda passage: passage.text_hash
    )
    texts = [passage.document.text for passage in sorted_passages]
    return [text[:PASSAGE_CHARACTERS] for text in texts if len(text) >= PASSAGE_CHARACTERS]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("instrument", help="An exported instrument's directory.")
    parser.add_argument("--literature", required=True)
    parser.add_argument("--code", required=True)
    options = parser.parse_args()
    instrument = Instrument.load(options.instrument)
    rng = random.Random(0)
    literature = read_passages(options.literature)[-PASSAGE_COUNT:]
    word_lists = [text.split() for text in literature]
    weekdays = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, "
    texts_by_kind = {
        "literature": literature,
        "code": read_passages(options.code)[-PASSAGE_COUNT:],
        "shuffled words": [" ".join(rng.sample(words, len(words))) for words in word_lists],
        "one phrase repeated": [" ".join(words[1:11] * 16) for words in word_lists],
        "counting": [
            ", ".join(map(str, range(start, start + 60))) for start in rng.sample(range(900), 8)
        ],
        "days of the week": [weekdays * 16],
    }
    for kind, texts in texts_by_kind.items():
        scores = instrument.score(texts, allow_flagged=True, tokens=False)
        phi, loss = np.mean([(score.phi, score.loss) for score in scores], axis=0)
        print_result(kind=kind, texts=len(texts), phi=phi, loss=loss)


if __name__ == "__main__":
    main()
