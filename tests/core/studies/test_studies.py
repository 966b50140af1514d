import csv
import io
import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import phi_core
from phi_core.data.automata import Automaton
from phi_core.errors import InputError
from phi_core.layers.gaussian import Gaussian
from phi_core.models.loading import ModelLoader
from phi_core.progress import ignore_progress
from phi_core.schemas import labels
from phi_core.schemas.automata_presets import PRESETS
from phi_core.schemas.reference_answers import parse_final_number
from phi_core.schemas.study_results import TASKS
from phi_core.schemas.study_specs import AutomataSpec
from phi_core.schemas.texts import validate_text
from phi_core.studies.automata import run_automata
from phi_core.studies.joint import JointlyTrainedModel, build_batch, compute_contrastive_loss
from phi_core.studies.languages import SEPARATOR_TOKEN_ID, TaskSampler
from phi_core.studies.selection import sample_answers
from phisweep import ServiceError
from tests.support import tiny
from tests.support.tiny import InterruptingMonitor

CPU = torch.device("cpu")
ARCHITECTURES = ["transformer", "lstm"]
DIFFICULTY_TEXTS = [
    {"text": text, "prompt": "Say: ", "level": index % 5}
    for index, text in enumerate(tiny.make_documents(30))
]
# 14 groups of 3 answers. The last 2 groups have no correct answer.
ANSWERS = [
    {"text": text, "group": index // 3, "correct": index % 3 == 0 and index < 36}
    for index, text in enumerate(tiny.make_documents(42))
]


@pytest.fixture
def small_presets(monkeypatch):
    for architecture, preset in PRESETS["cpu"].items():
        small_preset = replace(preset, context=48, batch_size=8, automata=40, steps=12)
        monkeypatch.setitem(PRESETS["cpu"], architecture, small_preset)


def test_automaton_sizes_and_description_length_match_documentation():
    rng = random.Random(0)
    for _ in range(50):
        automaton = Automaton.draw(rng)
        state_count, letter_count = len(automaton.edges), automaton.alphabet_size
        out_degrees = [len(edges) for edges in automaton.edges]
        assert 3 <= state_count <= 12
        assert 4 <= letter_count <= 18
        assert all(1 <= out_degree <= 4 for out_degree in out_degrees)
        bits_per_edge = 2 * math.log2(state_count) + math.log2(letter_count)
        expected_bits = math.log2(math.comb(18, letter_count)) + sum(out_degrees) * bits_per_edge
        assert automaton.description_bits == pytest.approx(expected_bits)


def test_only_memorized_tasks_reuse_words_and_automata():
    sampler, rng = TaskSampler(0), random.Random(0)

    def draw_words(task, **options):
        samples = [sampler.draw_sample(task, rng, **options) for _ in range(150)]
        token_ids = b"".join(bytes(sample.token_ids) for sample in samples)
        return token_ids.split(bytes([SEPARATOR_TOKEN_ID]))[:-1]

    def count_description_lengths(task):
        return len({sampler.draw_sample(task, rng).description_bits for _ in range(100)})

    fixed_words = set(draw_words("memorized_sequences"))
    assert 90 < len(fixed_words) <= 100
    assert {len(word) for word in draw_words("noise")} == set(range(10, 51))
    training_words = draw_words("memorized_sequences", perturbed=True)
    unchanged_fraction = np.mean([word in fixed_words for word in training_words])
    assert unchanged_fraction == pytest.approx(0.5, abs=0.05)
    assert count_description_lengths("memorized_automata") <= 10
    assert count_description_lengths("in_context") > 10


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_predictions_and_phi_are_causal(architecture):
    model = JointlyTrainedModel(architecture, PRESETS["cpu"][architecture], layer_index=0, seed=0)
    samples = [TaskSampler(0).draw_sample("in_context", random.Random(0))]
    original_batch, edited_batch = build_batch(samples, 60, CPU), build_batch(samples, 60, CPU)
    edited_batch.ids[:, 40:] = (edited_batch.ids[:, 40:] + 1) % SEPARATOR_TOKEN_ID
    original_output, edited_output = (
        model(model.prepare_inputs(batch, slice(None), torch.Generator().manual_seed(0)))
        for batch in (original_batch, edited_batch)
    )
    for original, edited in (
        (original_output.log_probs, edited_output.log_probs),
        (original_output.phi, edited_output.phi),
    ):
        # The outputs omit the start token, so index 39 is the first edited position.
        assert torch.allclose(original[:, :39], edited[:, :39], atol=1e-5)
        assert not torch.allclose(original[:, 39], edited[:, 39], atol=1e-5)


def test_contrastive_loss_matches_reference_and_ignores_padding():
    mean, log_var, noise = torch.randn(3, 4, 5, 6, generator=torch.Generator().manual_seed(0))
    posterior, mask = Gaussian(mean, log_var), torch.ones(4, 5)
    mask[3, 2:] = 0
    latents = posterior.sample(noise)
    loss = compute_contrastive_loss(posterior, latents, mask)
    log_density = torch.distributions.Normal(mean, (log_var / 2).exp()).log_prob(latents[1]).sum(-1)
    assert torch.isclose(loss[1, 0], -log_density[:, 0].log_softmax(0)[1], atol=1e-4)
    assert torch.isclose(loss[1, 4], -log_density[:3, 4].log_softmax(0)[1], atol=1e-4)
    assert loss[3, 2:].abs().sum() == 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_resumed_automata_study_matches_uninterrupted_run(small_presets, architecture):
    spec = AutomataSpec(architecture=architecture, layers="0-1", contrastive=0.1)
    expected = phi_core.automata_study(**dict(spec))
    assert [model.layer for model in expected.layers] == [0, 1]
    assert tuple(expected.tasks) == TASKS

    monitor = InterruptingMonitor(18)
    with pytest.raises(KeyboardInterrupt):
        run_automata(spec, CPU, monitor)
    assert run_automata(spec, CPU, monitor) == expected

    without_contrastive = phi_core.automata_study(**dict(spec) | {"contrastive": 0, "layers": [0]})
    assert without_contrastive.tasks != expected.layers[0].tasks


def test_large_kl_weight_gives_collapsed_verdict(small_presets):
    result = phi_core.automata_study(kl_weight=1e4, steps=150)
    assert result.verdict == "collapsed"
    assert result.tasks["in_context"].twin_loss < 2.8


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_paper_preset_has_finite_gradients(architecture):
    model = JointlyTrainedModel(architecture, PRESETS["paper"][architecture], layer_index=0, seed=0)
    samples = [TaskSampler(0).draw_sample(task, random.Random(0)) for task in TASKS]
    batch = build_batch(samples, 16, CPU)
    [phase] = model.build_phases()
    phase.loss.compute(phase.loss.prepare_inputs(batch, slice(None), torch.Generator())).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_multi_layer_scores_match_single_layer_scores(model, corpus):
    sweep = phi_core.sweep(model, corpus, layers=[0, 2], **tiny.SWEEP)
    instruments = list(sweep.instruments.values())
    with pytest.raises(InputError, match="allow_flagged"):
        phi_core.difficulty_study(instruments, DIFFICULTY_TEXTS)
    result = phi_core.difficulty_study(instruments, DIFFICULTY_TEXTS, allow_flagged=True)
    expected_phi = [
        score.phi
        for instrument in instruments
        for score in instrument.score(DIFFICULTY_TEXTS, allow_flagged=True)
    ]
    assert [row["phi"] for row in result.rows] == pytest.approx(expected_phi)
    for layer_result in result.layers:
        assert f"layer {layer_result.layer} ({layer_result.verdict})" in result.finding


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("so 3 + 4 = 7.\n#### 1,250", 1250),
        ("It is -$2.50.", -2.5),
        ("10-3", 3),
        ("1,2,3", 3),
        ("a .5", 0.5),
        ("none", None),
    ],
)
def test_parse_final_number(text, expected):
    assert parse_final_number(text) == expected


def test_numeric_labels_accept_locale_formats_unless_ambiguous():
    spellings = ["1,5", "0,125", "\N{MINUS SIGN}2.25", "\N{FULLWIDTH DIGIT THREE}"]
    assert list(map(labels.parse_number, spellings)) == [1.5, 0.125, -2.25, 3]
    ambiguous_text = validate_text({"text": "a", "Level": "1,200"})
    with pytest.raises(InputError, match="row_index 0: 'level' is '1,200'"):
        labels.read_label_column([ambiguous_text], "level", labels.parse_number)


def test_sampled_answer_is_correct_if_final_number_matches_reference():
    model = ModelLoader("cpu").load("distilbert/distilgpt2")
    question = validate_text(
        {"prompt": "1\n\n2\n\n3\n\n1\n\n2\n\n3\n\n1\n\n2\n", "text": "So it is 3."}
    )
    answers = sample_answers(
        model, [question], sample_count=24, max_tokens=8, seed=0, report=ignore_progress
    )
    assert any(answer.model_extra["correct"] for answer in answers)
    for answer in answers:
        assert answer.model_extra["correct"] == (answer.text.strip() == "3")


def test_selection_raises_if_no_sampled_answer_is_correct(instrument):
    questions = [{"prompt": f"{number} + 1 =", "text": str(number + 1)} for number in range(10)]
    with pytest.raises(InputError, match="0 of 20 answers are correct"):
        phi_core.selection_study(instrument, questions, samples=2, max_tokens=8, allow_flagged=True)


def test_studies_report_unseen_prompt_tokens(instrument):
    texts = [
        {"prompt": " of" * (100 if index < 2 else 3), "text": " of" * 4, "level": index % 5}
        | {"group": index // 2, "correct": index % 2}
        for index in range(20)
    ]
    for run_study in (phi_core.difficulty_study, phi_core.selection_study):
        result = run_study(instrument, texts, allow_flagged=True)
        assert [row["unseen_prompt_tokens"] for row in result.rows] == [73, 73] + [0] * 18
        assert result.unseen_prompt_tokens == 146
        assert "2 of 20 prompts" in result.finding and "146 prompt tokens" in result.finding


@pytest.fixture(scope="module")
def selection_result(client, completed_sweep):
    study = client.study("selection", completed_sweep.id, ANSWERS, layer=1, allow_flagged=True)
    return study.result


def test_service_difficulty_export_matches_scoring(client, completed_sweep):
    options = {"layer": 1, "allow_flagged": True}
    study = client.study("difficulty", completed_sweep.id, DIFFICULTY_TEXTS, **options)
    assert [level.texts for level in study.result.layers[0].levels] == [6] * 5
    rows = csv.DictReader(io.StringIO(client.export(study, "csv").decode("utf-8-sig")))
    scores = client.score(completed_sweep.id, DIFFICULTY_TEXTS, **options)
    assert [float(row["phi"]) for row in rows] == pytest.approx([score.phi for score in scores])


def test_service_selection_counts_answers_groups_and_pairs(selection_result, completed_sweep):
    counts = selection_result.answers, selection_result.groups, selection_result.pairs
    assert counts == (42, 12, 24)
    assert selection_result.verdict == completed_sweep.layers[1].verdict


def test_service_complexity_study_can_be_listed_fetched_and_deleted(client, completed_sweep):
    study = client.study(
        "complexity", completed_sweep.id, automata=20, layers="0-1", allow_flagged=True
    )
    assert [layer_result.texts for layer_result in study.result.layers] == [20, 20]
    assert next(client.studies()).finding == study.result.finding
    assert client.job(study.id) == study
    client.delete(study)
    assert study.id not in [summary.id for summary in client.studies()]


def test_invalid_study_is_rejected_at_submission(client, completed_sweep):
    def get_error(**body):
        with pytest.raises(ServiceError) as exception_info:
            client._send_request("POST", "/v1/studies", json=body)
        return str(exception_info.value)

    difficulty = {"kind": "difficulty", "sweep": completed_sweep.id}
    selection = {"kind": "selection", "sweep": completed_sweep.id}
    texts = DIFFICULTY_TEXTS
    non_numeric_texts = [*texts, {"text": "a", "level": "hard"}]
    assert "no usable layer" in get_error(**difficulty, texts=texts)
    assert "allow_flagged" in get_error(**difficulty, texts=texts, layers=[1])
    assert "row_index 30: 'level' is 'hard'" in get_error(**difficulty, texts=non_numeric_texts)
    assert "no 'rank'. Its fields are ['level']" in get_error(
        **difficulty, texts=texts, label="rank"
    )
    assert "same 'level'" in get_error(**difficulty, texts=texts[:1] * 20)
    assert "2 of 2 have both" in get_error(**selection, texts=ANSWERS[:6])
    assert "has layers 0 to" in get_error(kind="automata", layers=[40])
    assert get_error(kind="automata", steps=0).startswith("steps:")


def test_command_reads_labels_from_spreadsheet_csv(
    service, completed_sweep, selection_result, tmp_path
):
    lines = [f"{row['text']};{row['group']};{str(row['correct']).upper()}" for row in ANSWERS]
    csv_path = tmp_path / "answers.csv"
    csv_path.write_text("\r\n".join(["Text; Group ;CORRECT", *lines, ";;"]), "utf-8-sig")
    arguments = [completed_sweep.id, csv_path, "--layer", 1, "--allow-flagged"]

    study = json.loads(service.run("study", "selection", *arguments, "--json").stdout)
    assert study["result"] == selection_result.model_dump(mode="json")
    assert "higher_phi" in service.run("show", study["id"]).stdout
    assert study["id"] in service.run("list", "studies").stdout

    process = service.run("study", "difficulty", *arguments, "--label", "group")
    assert "given loss" in process.stdout, process.stderr
