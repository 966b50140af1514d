"""The selection study, on answers that the caller provides or that the model generates."""

import re
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from phi_core.errors import InputError
from phi_core.instruments.instrument import Instrument, build_scorer
from phi_core.models.generation.generator import TextGenerator
from phi_core.models.loading import LoadedModel
from phi_core.progress import ProgressCallback, ignore_progress, scale_progress
from phi_core.schemas.reference_answers import parse_final_number
from phi_core.schemas.study_results import LayerReference, Selection, SelectionResult
from phi_core.schemas.study_specs import find_mixed_groups, validate_sampling_inputs
from phi_core.schemas.texts import Text, TextLike, iterate_texts, validate_text
from phi_core.studies.correlation import describe_trend
from phi_core.studies.pairs import compare_rules
from phi_core.studies.score_table import compute_score_table, format_layer_reference

BLANK_LINE_PATTERN = re.compile(r"(?<=\S)[ \t]*\n\n")
"""The stop pattern for a model that has no chat template, and so no end-of-turn token."""
SAMPLING_PROGRESS_FRACTION = 0.8


def sample_answers(
    model: LoadedModel,
    questions: Sequence[Text],
    sample_count: int,
    max_tokens: int,
    seed: int,
    report: ProgressCallback,
) -> list[Text]:
    """Generate `sample_count` answers to each `prompt` in `questions`, and label them.

    An answer is `correct` if it ends within `max_tokens` and its last number equals the last
    number of the question's `text`. Blank answers cannot be scored, and are dropped.
    Raises `InputError` if a prompt and `max_tokens` exceed the model's context limit.
    """
    stop_pattern = None if model.tokenizer.hf_tokenizer.chat_template else BLANK_LINE_PATTERN
    generator = TextGenerator(model, max_tokens, stop_pattern)
    answers = []
    for question_index, question in enumerate(questions):
        prompt = model.tokenizer.render_question(question.prompt or "")
        expected_number = parse_final_number(question.text or "")
        seeds = [f"{seed} {question_index} {sample_index}" for sample_index in range(sample_count)]
        check_cancelled = partial(report, question_index / len(questions))
        try:
            [completions] = generator.generate([prompt], seeds, check_cancelled)
        except InputError as error:
            raise InputError(f"{question.get_origin()}: {error}") from error
        answers += [
            validate_text(
                {
                    "prompt": prompt,
                    "text": text,
                    "phisweep_origin": question.phisweep_origin,
                    "group": question_index,
                    "correct": not cut_short and parse_final_number(text) == expected_number,
                    "cut_short": cut_short,
                    "answer": text,
                }
            )
            for text, cut_short in completions
            if text.strip()
        ]
    return answers


def _format_finding(layer: LayerReference, selection: Selection) -> str:
    return (
        f"At {format_layer_reference(layer)}, higher PHi picks the right answer in "
        f"{selection.rules['higher_phi'].accuracy:.0%} of pairs, and lower loss in "
        f"{selection.rules['lower_loss'].accuracy:.0%}. Given loss and length, "
        f"{describe_trend(selection.partial_r_given_length_ci, 'being right')}. "
        "PHi measures; it does not verify."
    )


def selection_study(
    instrument: Instrument,
    texts: Iterable[TextLike],
    *,
    samples: int = 0,
    max_tokens: int = 256,
    seed: int = 0,
    allow_flagged: bool = False,
    report: ProgressCallback = ignore_progress,
) -> SelectionResult:
    """Measure how often PHi, loss and length pick the correct answer of a pair.

    With `samples` 0, each text is an answer with a `correct` field and a `group`, which defaults
    to its prompt. Otherwise each text is a `prompt` with its reference answer, and the instrument's
    model generates `samples` answers of at most `max_tokens` tokens to it, seeded by `seed`.
    `report` receives the completed fraction.

    Raises `InputError` if a label is invalid, too few groups have both a correct and an incorrect
    answer, or the instrument is not `usable` and `allow_flagged` is false.
    """
    answers = list(iterate_texts(texts))
    if samples:
        questions = answers
        validate_sampling_inputs(questions, samples)
        # Reject a flagged instrument before the slow sampling, not after it.
        build_scorer([instrument], allow_flagged=allow_flagged)
        report_sampling = scale_progress(report, 0, SAMPLING_PROGRESS_FRACTION)
        answers = sample_answers(
            instrument.model, questions, samples, max_tokens, seed, report_sampling
        )
        report = scale_progress(report, SAMPLING_PROGRESS_FRACTION, 1)

    groups, is_correct = find_mixed_groups(answers)
    scored_indices = sorted(index for group in groups for index in group)
    scored_answers = [answers[index] for index in scored_indices]
    table = compute_score_table(instrument, scored_answers, allow_flagged, report)

    table_indices = {index: table_index for table_index, index in enumerate(scored_indices)}
    [layer_scores] = table.layer_scores
    selection = compare_rules(
        [[table_indices[index] for index in group] for group in groups],
        np.array(is_correct)[scored_indices],
        layer_scores.phi,
        table.loss,
        table.token_counts,
    )
    outcome = table.build_outcome(_format_finding(layer_scores.reference, selection))
    return SelectionResult(
        **dict(selection), **dict(layer_scores.reference), **dict(outcome), answers=len(answers)
    )
