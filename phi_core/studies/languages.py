"""Samples of the automata study's four tasks, as token ids."""

import random
from typing import NamedTuple

from phi_core.data.automata import ALPHABET, WORD_LENGTH_RANGE, Automaton, draw_word_count
from phi_core.data.batches import Window
from phi_core.schemas.study_results import TaskName

SEPARATOR_TOKEN_ID = len(ALPHABET)
START_TOKEN_ID = SEPARATOR_TOKEN_ID + 1
VOCABULARY_SIZE = START_TOKEN_ID + 1
FIXED_AUTOMATON_COUNT = 10
"""For each of the two memorized tasks."""
FIXED_WORDS_PER_AUTOMATON = 10
WORD_PERTURBATION_PROBABILITY = 0.5
PERTURBED_LETTER_FRACTION = 0.2
_LETTER_TOKEN_IDS = {letter: index for index, letter in enumerate(ALPHABET)}


class Sample(NamedTuple):
    token_ids: Window
    description_bits: float
    """Description length of the generating automaton; 0 for `memorized_sequences` and `noise`."""


def _perturb_word(word: list[str], rng: random.Random) -> list[str]:
    """Replace `PERTURBED_LETTER_FRACTION` of the letters with uniform random letters."""
    replacement_count = round(PERTURBED_LETTER_FRACTION * len(word))
    replaced_indices = set(rng.sample(range(len(word)), replacement_count))
    return [
        rng.choice(ALPHABET) if index in replaced_indices else letter
        for index, letter in enumerate(word)
    ]


def _tokenize_words(words: list[list[str]]) -> list[int]:
    token_ids = []
    for word in words:
        token_ids += [_LETTER_TOKEN_IDS[letter] for letter in word]
        token_ids.append(SEPARATOR_TOKEN_ID)
    return token_ids


class TaskSampler:
    """Draws samples of each task. `seed` determines the automata and words to be memorized."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        rng = random.Random(f"languages {seed}")
        self.fixed_automata = [Automaton.draw(rng) for _ in range(FIXED_AUTOMATON_COUNT)]
        word_automata = [Automaton.draw(rng) for _ in range(FIXED_AUTOMATON_COUNT)]
        self.fixed_word_lists = [
            [automaton.sample_word(rng) for _ in range(FIXED_WORDS_PER_AUTOMATON)]
            for automaton in word_automata
        ]

    def draw_sample(self, task: TaskName, rng: random.Random, *, perturbed: bool = False) -> Sample:
        """Draw a sequence of words. Except for `noise`, they all come from one automaton.

        If `perturbed`, each word is perturbed with probability `WORD_PERTURBATION_PROBABILITY`.
        """
        word_count, description_bits = draw_word_count(rng), 0.0
        if task == "memorized_sequences":
            words = rng.choices(rng.choice(self.fixed_word_lists), k=word_count)
        elif task == "noise":
            words = [
                rng.choices(ALPHABET, k=rng.randint(*WORD_LENGTH_RANGE)) for _ in range(word_count)
            ]
        else:
            is_in_context = task == "in_context"
            automaton = Automaton.draw(rng) if is_in_context else rng.choice(self.fixed_automata)
            words = [automaton.sample_word(rng) for _ in range(word_count)]
            description_bits = automaton.description_bits
        if perturbed:
            words = [
                _perturb_word(word, rng) if rng.random() < WORD_PERTURBATION_PROBABILITY else word
                for word in words
            ]
        return Sample(_tokenize_words(words), description_bits)
