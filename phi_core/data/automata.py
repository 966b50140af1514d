"""Random probabilistic finite automata, which generate text of known description length."""

import math
import random
from dataclasses import dataclass
from typing import Self

ALPHABET = "abcdefghijklmnopqr"
WORD_LENGTH_RANGE = 10, 50
"""The minimum and maximum number of letters in a word."""


def draw_word_count(rng: random.Random) -> int:
    """Draw the number of words in one sample."""
    return rng.randint(10, 20)


@dataclass(frozen=True)
class Automaton:
    """An automaton that starts in state 0 and emits one letter per transition."""

    edges: tuple[tuple[tuple[str, int], ...], ...]
    """For each state, its equally probable (letter, next state) transitions."""
    alphabet_size: int
    """The size of the subset of `ALPHABET` from which the edges' letters were drawn."""

    @classmethod
    def draw(cls, rng: random.Random) -> Self:
        """Draw an automaton with 3 to 12 states, 4 to 18 letters and 1 to 4 edges per state."""
        state_count = rng.randint(3, 12)
        alphabet = rng.sample(ALPHABET, rng.randint(4, len(ALPHABET)))
        edges = []
        for state in range(state_count):
            labels = rng.sample(alphabet, rng.randint(1, 4))
            # The first edges form a cycle, so every state is reachable.
            targets = [(state + 1) % state_count] + [rng.randrange(state_count) for _ in labels[1:]]
            edges.append(tuple(zip(labels, targets, strict=True)))
        return cls(tuple(edges), len(alphabet))

    @property
    def description_bits(self) -> float:
        """The bits that encode the alphabet subset, and each edge's source, target and letter."""
        bits_per_edge = 2 * math.log2(len(self.edges)) + math.log2(self.alphabet_size)
        alphabet_bits = math.log2(math.comb(len(ALPHABET), self.alphabet_size))
        return alphabet_bits + bits_per_edge * sum(map(len, self.edges))

    def sample_word(self, rng: random.Random) -> list[str]:
        """Return the letters of a random walk from state 0."""
        state, word = 0, []
        for _ in range(rng.randint(*WORD_LENGTH_RANGE)):
            letter, state = rng.choice(self.edges[state])
            word.append(letter)
        return word

    def sample_text(self, rng: random.Random) -> str:
        """Return words separated by `|`. Spaces between letters make each letter one token."""
        return " | ".join(" ".join(self.sample_word(rng)) for _ in range(draw_word_count(rng)))
