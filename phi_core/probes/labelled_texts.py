"""A probe sweep on the caller's labelled texts."""

from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from phi_core.errors import InputError
from phi_core.instruments.scoring import render_text
from phi_core.intervals import Array
from phi_core.models.devices import describe_device
from phi_core.models.loading import LoadedModel
from phi_core.probes.linear import Split, compute_readout, describe_readout, fit_layer_probes
from phi_core.probes.states import check_prompt_length
from phi_core.progress import ProgressCallback
from phi_core.schemas.probe_results import ProbeResult
from phi_core.schemas.probe_specs import FOLD_COUNT, ProbeOptions, read_classes_and_groups
from phi_core.schemas.texts import Text


def _encode_text(model: LoadedModel, text: Text) -> list[int]:
    try:
        [ids] = model.tokenizer.encode_texts([render_text(text, model.tokenizer)])
        ids = [model.tokenizer.start_token_id, *ids]
        check_prompt_length(model, ids)
    except InputError as error:
        raise InputError(f"{text.get_origin()}: {error}") from error
    return ids


def _split_texts(labels: Array, groups: Sequence[str], seed: int) -> Split:
    """A split that is stratified by `labels`, and keeps each of `groups` together."""
    group_indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    splitter = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=seed)
    folds = splitter.split(labels, labels, [group_indices[group] for group in groups])
    test_fold, validation_fold, *train_folds = (fold_indices for _, fold_indices in folds)
    return Split(np.hstack(train_folds), validation_fold, test_fold)


def probe_texts(
    model: LoadedModel, texts: Sequence[Text], options: ProbeOptions, report: ProgressCallback
) -> ProbeResult:
    """Probe every layer of `model` for the field `options.label` of `texts`.

    Raises `InputError` if the labels are invalid or a text exceeds the model's context limit.
    """
    classes, groups = read_classes_and_groups(texts, options.label)
    class_names, labels = np.unique(np.array(classes, object), return_inverse=True)
    split = _split_texts(labels, groups, options.seed)
    prompts = [_encode_text(model, text) for text in texts]
    probes = fit_layer_probes(model, prompts, labels, split, report)
    readout = compute_readout([probes])

    split_names = dict.fromkeys(split.test, "test") | dict.fromkeys(split.validation, "validation")
    predictions = class_names[probes.probabilities[readout.layer].argmax(-1)]
    rows = [
        text.build_result_row({"split": split_names.get(index, "train"), "predicted": prediction})
        for index, (text, prediction) in enumerate(zip(texts, predictions, strict=True))
    ]
    return ProbeResult(
        model=model.info,
        device=describe_device(model.hooked_model.device),
        texts=readout,
        finding=describe_readout(readout),
        rows=rows,
    )
