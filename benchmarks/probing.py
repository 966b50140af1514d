"""Time a probe sweep against a baseline: `generate` for each arm, and scikit-learn at each layer.

Both use the same model, tasks, hints and stopping rule. The sweep's time includes its controls,
grading and statistics; the baseline only fits probes and generates. The default task counts are a
quarter of the `quick` budget's.
"""

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import build_argument_parser, print_result, time_call
from phi_core.models.generation.generator import TEMPERATURE, TOP_K, TOP_P
from phi_core.models.loading import LoadedModel, ModelLoader
from phi_core.models.pretrained import get_transformers_model
from phi_core.probes.answers import FUNCTION_END_PATTERN, build_prompt
from phi_core.probes.linear import MAX_COMPONENT_COUNT
from phi_core.probes.runner import run_probe
from phi_core.probes.tasks import FUNCTION_HEADER, Task, draw_tasks
from phi_core.progress import Monitor
from phi_core.schemas.probe_specs import ProbeOptions

TASK_DEPTH = 2


def _encode_prompt(model: LoadedModel, prompt: str) -> torch.Tensor:
    return torch.tensor([model.tokenizer.encode_prompt(prompt)], device=model.hooked_model.device)


@torch.no_grad()
def fit_baseline_probes(model: LoadedModel, tasks: list[Task], train_count: int) -> None:
    """At each layer, fit a probe on the first `train_count` tasks, and predict for the others."""
    decoder = get_transformers_model(model.hooked_model).get_decoder()
    last_token_states = []
    for task in tasks:
        ids = _encode_prompt(model, build_prompt(model.tokenizer, task))
        hidden_states = decoder(ids, output_hidden_states=True).hidden_states[1:]
        last_token_states.append([state[0, -1].float().cpu().numpy() for state in hidden_states])
    labels = [task.pipeline[0].operation for task in tasks]
    for features in np.array(last_token_states).swapaxes(0, 1):
        probe = make_pipeline(
            StandardScaler(),
            PCA(min(MAX_COMPONENT_COUNT, train_count - 1, model.info.width)),
            LogisticRegression(class_weight="balanced", max_iter=200),
        )
        probe.fit(features[:train_count], labels[:train_count]).predict(features[train_count:])


def generate_baseline_answers(
    model: LoadedModel, prompt: str, sample_count: int, max_tokens: int
) -> str:
    """Generate `sample_count` sampled answers and a greedy one. Return the greedy function body."""
    prompt_ids, tokenizer = _encode_prompt(model, prompt), model.tokenizer.hf_tokenizer

    def decode_completions(sequences: torch.Tensor) -> list[str]:
        return tokenizer.batch_decode(sequences[:, prompt_ids.shape[1] :], skip_special_tokens=True)

    def has_function_ended(sequences: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        matches = map(FUNCTION_END_PATTERN.search, decode_completions(sequences))
        return torch.tensor([bool(match) for match in matches], device=prompt_ids.device)

    generate = get_transformers_model(model.hooked_model).generate
    common_options = {
        "max_new_tokens": max_tokens,
        "stopping_criteria": [has_function_ended],
        "attention_mask": torch.ones_like(prompt_ids),
    }
    sampling_options = {
        "num_return_sequences": sample_count,
        "temperature": TEMPERATURE,
        "top_p": TOP_P,
        "top_k": TOP_K,
    }
    generate(prompt_ids, do_sample=True, **sampling_options, **common_options)
    [greedy_text] = decode_completions(generate(prompt_ids, do_sample=False, **common_options))
    return FUNCTION_END_PATTERN.split(greedy_text)[0]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="quick")
    for name, default in {"train": 40, "test": 16, "answered": 3}.items():
        parser.add_argument(f"--{name}-tasks", type=int, default=default)
    parser.add_argument("--max-tokens", type=int)
    options = ProbeOptions(**vars(parser.parse_args()), depths=[TASK_DEPTH])
    model, sizes = ModelLoader().load(options.model), options.get_sizes()

    result, sweep_seconds = time_call(lambda: run_probe(model, options, [], Monitor()))

    tasks = draw_tasks(TASK_DEPTH, sizes, options.seed).all_tasks
    _, probing_seconds = time_call(lambda: fit_baseline_probes(model, tasks, sizes.train_tasks))
    greedy_rows = [row for row in result.rows if row["sample"] == 0]
    torch.manual_seed(0)
    function_bodies, generation_seconds = time_call(
        lambda: [
            generate_baseline_answers(model, row["prompt"], options.samples, sizes.max_tokens)
            for row in greedy_rows
        ]
    )
    equal_count = sum(
        row["answer"] == FUNCTION_HEADER + function_body
        for row, function_body in zip(greedy_rows, function_bodies, strict=True)
    )
    print_result(
        device=result.device,
        seconds=sweep_seconds,
        baseline_probing_seconds=probing_seconds,
        baseline_generation_seconds=generation_seconds,
        ratio=(probing_seconds + generation_seconds) / sweep_seconds,
        greedy_answers=len(greedy_rows),
        equal=equal_count,
    )


if __name__ == "__main__":
    main()
