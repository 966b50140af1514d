"""Load and cache a model, in the fastest precision that preserves its loss."""

import gc
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional as F

from phi_core.data.corpus import builtin
from phi_core.data.tokenizer import TextTokenizer
from phi_core.errors import InputError
from phi_core.models.adapters import attach_adapter, merge_adapter
from phi_core.models.devices import choose_device, has_fast_bf16
from phi_core.models.files import ModelFiles, locate_model
from phi_core.models.hashing import HASH_LENGTH
from phi_core.models.hooked_model import HookedModel, SequenceModel
from phi_core.models.pretrained import Pretrained, read_config, read_tokenizer
from phi_core.models.quantization import describe_quantization, get_quantization_config
from phi_core.models.reference import Fp32Reference
from phi_core.models.weights import read_weights
from phi_core.schemas.choices import Precision
from phi_core.schemas.provenance import AdapterInfo, ModelInfo

MAX_BF16_SHIFT = 0.05
"""Nats per token. `loss_delta` compares two losses in one precision, so a small shift cancels."""
MIN_BF16_WIDTH = 256
"""Narrower models spend their time outside matrix products, so bf16 gains nothing."""
ADAPTER_CHECK_TOKENS = 32
"""Tokens of each check text on which a merged adapter is compared with the unmerged one."""
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class LoadedModel:
    """A frozen model with its tokenizer and provenance."""

    hooked_model: HookedModel
    tokenizer: TextTokenizer
    info: ModelInfo
    context_limit: int | None = None
    """The maximum sequence length in tokens, or None if there is no limit."""
    files: ModelFiles | None = None
    """The files that were loaded, or None for a wrapped module."""

    def __post_init__(self) -> None:
        self.tokenizer.model_vocabulary_size = self.hooked_model.head.vocabulary_size

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Return whether a stored `fingerprint` identifies this model's weights."""
        if self.files is None:
            return fingerprint == self.info.fingerprint
        return self.files.matches_fingerprint(fingerprint)

    @classmethod
    def wrap(
        cls, model: SequenceModel, tokenizer: Any, name: str, context_limit: int | None = None
    ) -> Self:
        """Wrap a plain PyTorch module, and freeze it in place.

        Args:
            model: An `nn.Module` that follows `SequenceModel`.
            tokenizer: A transformers tokenizer.
            name: The name recorded in provenance. The revision is a hash of the weights.
            context_limit: The maximum sequence length in tokens, or None for no limit.

        Raises:
            InputError: `model` fails the load-time checks of `HookedModel`.
        """
        assert isinstance(model, torch.nn.Module)
        state_dict = model.eval().requires_grad_(False).state_dict()
        serialized = save({key: tensor.cpu().clone() for key, tensor in state_dict.items()})
        fingerprint = hashlib.sha256(serialized).hexdigest()[:HASH_LENGTH]
        hooked_model = HookedModel(model, model.head.get_parameter("weight").device)
        info = _build_model_info(hooked_model, name, fingerprint, fingerprint, type(model).__name__)
        return cls(hooked_model, TextTokenizer(tokenizer), info, context_limit)


class _PreparedModel(NamedTuple):
    """A model with any adapter applied."""

    pretrained: Pretrained
    adapter: AdapterInfo | None = None
    fp32_loss: float | None = None
    """The mean fp32 loss on the check texts in nats per token, or None if it was not requested."""


def _build_model_info(
    hooked_model: HookedModel, name: str, revision: str, fingerprint: str, architecture: str
) -> ModelInfo:
    return ModelInfo(
        name=name,
        revision=revision,
        fingerprint=fingerprint,
        architecture=architecture,
        blocks=len(hooked_model.blocks),
        width=hooked_model.width,
        precision="bf16" if hooked_model.dtype == torch.bfloat16 else "fp32",
        skips_blocks=hooked_model.skips_blocks,
    )


def _make_check_ids(
    tokenizer: TextTokenizer, context_limit: int | None, device: torch.device
) -> Tensor:
    """Return token ids [4, time] of prose and code, for the precision and adapter checks."""
    texts = [
        max(documents[offset::2], key=len)
        for documents in (builtin.list_prose_documents(), builtin.list_code_documents())
        for offset in (0, 1)
    ]
    rows = tokenizer.encode_texts([text[:2000] for text in texts])
    length = min(192, (context_limit or 256) - 1, *map(len, rows))
    return torch.tensor([[tokenizer.start_token_id, *row[:length]] for row in rows], device=device)


@torch.no_grad()
def _compute_mean_loss(hooked_model: HookedModel, ids: Tensor) -> float:
    features = hooked_model.compute_final_hidden_states(ids)
    return float(hooked_model.head.compute_loss(features[:, :-1], ids[:, 1:]).mean())


def _run_fp32_reference(reference: Fp32Reference, model: Any, ids: Tensor) -> tuple[float, Tensor]:
    """Return the mean loss, and the logits of the first `ADAPTER_CHECK_TOKENS` positions."""
    logits = reference.compute_logits(model, ids)
    row_losses = [
        F.cross_entropy(row_logits[:-1], row_ids[1:])
        for row_logits, row_ids in zip(logits, ids.to(logits.device), strict=True)
    ]
    return float(torch.stack(row_losses).mean()), logits[:, :ADAPTER_CHECK_TOKENS].clone()


def _check_vocabulary(pretrained: Pretrained, tokenizer: TextTokenizer, name: str) -> None:
    vocabulary_size = len(pretrained.head.get_parameter("weight"))
    if (
        tokenizer.hf_tokenizer.vocab_size > vocabulary_size
        or tokenizer.start_token_id >= vocabulary_size
    ):
        raise InputError(
            f"The tokenizer of {name} has {len(tokenizer.hf_tokenizer)} tokens, but the "
            f"model's vocabulary size is {vocabulary_size}."
        )


class ModelLoader:
    """Loads models, and caches the most recent one.

    Args:
        device: A name that `choose_device` accepts. "spread" divides the blocks among all GPUs.
        allowed_directories: The directories that may contain local models. None allows any.
    """

    def __init__(
        self, device: str | None = None, allowed_directories: Sequence[Path] | None = None
    ) -> None:
        self.device, self.spread = choose_device(device), device == "spread"
        self.allowed_directories = allowed_directories
        self._cached_model: LoadedModel | None = None
        self._requested_precision = ""

    def load(
        self,
        name: str,
        revision: str | None = None,
        precision: Precision | Literal["auto"] = "auto",
        *,
        base_revision: str | None = None,
    ) -> LoadedModel:
        """Load a model, or return the cached one if it matches.

        Args:
            name: A name on the Hub, or a directory.
            revision: A branch, tag or commit, or a directory's hash. None takes the latest.
            precision: "auto" takes bf16 where it is fast and changes the loss by less than
                `MAX_BF16_SHIFT`, and fp32 otherwise.
            base_revision: The revision of an adapter's base. None takes the adapter's setting.

        Raises:
            InputError: The model is missing, invalid, not at `revision`, or modified while loading.
            HubUnavailableError: The Hub request failed, and the files are not cached.
        """
        if cached_model := self._get_cached_model(name, revision, base_revision, precision):
            return cached_model
        files = locate_model(name, revision, self.allowed_directories, base_revision=base_revision)
        base_revision = files.base.revision if files.base else None
        if cached_model := self._get_cached_model(name, files.revision, base_revision, precision):
            return cached_model
        self.release()  # Frees the old weights before the new ones are allocated.
        self._cached_model = self._read_model(files, precision)
        self._requested_precision = precision
        return self._cached_model

    def load_pinned(self, info: ModelInfo) -> LoadedModel:
        """Load the model that a stored `info` describes. Raises the errors of `load`."""
        base_revision = info.adapter.base_revision if info.adapter else None
        return self.load(info.name, info.revision, info.precision, base_revision=base_revision)

    def release(self) -> None:
        """Drop the cached model, and free its memory if nothing else references it."""
        if self._cached_model:
            self._cached_model = None
            gc.collect()  # A model with hooks is part of a reference cycle.

    def _get_cached_model(
        self, name: str, revision: str | None, base_revision: str | None, precision: str
    ) -> LoadedModel | None:
        if self._cached_model is None:
            return None
        info = self._cached_model.info
        identity = info.name, info.revision, info.adapter.base_revision if info.adapter else None
        is_same_model = identity == (name, revision, base_revision)
        is_same_precision = precision in (self._requested_precision, info.precision)
        return self._cached_model if is_same_model and is_same_precision else None

    def _read_model(self, files: ModelFiles, precision: Precision | Literal["auto"]) -> LoadedModel:
        config = read_config(files)
        width = getattr(config.get_text_config(), "hidden_size", MIN_BF16_WIDTH)
        if precision != "auto":
            return self._read_in_precision(files, precision)
        if not has_fast_bf16(self.device) or width < MIN_BF16_WIDTH:
            return self._read_in_precision(files, "fp32")
        loaded = self._read_in_precision(files, "bf16", measure_shift=True)
        loss_shift = loaded.info.bf16_loss_shift
        if loss_shift is not None and abs(loss_shift) < MAX_BF16_SHIFT:
            return loaded
        del loaded
        gc.collect()
        loaded = self._read_in_precision(files, "fp32")
        return replace(loaded, info=loaded.info.model_copy(update={"bf16_loss_shift": loss_shift}))

    def _read_in_precision(
        self, files: ModelFiles, precision: Precision, *, measure_shift: bool = False
    ) -> LoadedModel:
        config, base_files = read_config(files), files.base or files
        quantization = get_quantization_config(config, base_files.name)
        fingerprint = files.compute_fingerprint()
        try:
            tokenizer = TextTokenizer(read_tokenizer(files))
            prepared = self._prepare_model(files, tokenizer, precision, measure_shift)
        finally:  # Also on failure, where a partly written file is the cause to report.
            files.check_unmodified()
        hooked_model = HookedModel(prepared.pretrained, self.device)
        context_limit = prepared.pretrained.context_limit
        loss_shift = None
        if prepared.fp32_loss is not None:
            ids = _make_check_ids(tokenizer, context_limit, self.device)
            loss_shift = _compute_mean_loss(hooked_model, ids) - prepared.fp32_loss
        quantization_label = describe_quantization(quantization) if quantization else None
        # Some quantizers override the dtype.
        if quantization_label and hooked_model.dtype != DTYPES[precision]:
            quantization_label += f" with {hooked_model.dtype} activations"
        info = _build_model_info(
            hooked_model, files.name, files.revision, fingerprint, config.model_type
        ).model_copy(
            update={
                "precision": precision,
                "bf16_loss_shift": loss_shift,
                "quantization": quantization_label,
                "adapter": prepared.adapter,
            }
        )
        return LoadedModel(hooked_model, tokenizer, info, context_limit, files)

    def _prepare_model(
        self, files: ModelFiles, tokenizer: TextTokenizer, precision: Precision, measure_shift: bool
    ) -> _PreparedModel:
        """Read the weights, apply any adapter, and compute the fp32 loss if `measure_shift`."""
        base_files = files.base or files
        model = read_weights(base_files, DTYPES[precision], self.device, spread=self.spread)
        pretrained = Pretrained(model)
        _check_vocabulary(pretrained, tokenizer, files.name)
        if not (files.base or measure_shift):
            return _PreparedModel(pretrained)
        ids = _make_check_ids(tokenizer, pretrained.context_limit, self.device)
        reference = Fp32Reference(model, pretrained.blocks, base_files)
        if files.base is None:
            base_loss, _ = _run_fp32_reference(reference, model, ids)
            return _PreparedModel(pretrained, fp32_loss=base_loss)
        adapted = attach_adapter(model, files)
        fp32_loss, fp32_logits = None, None
        if precision == "bf16":
            fp32_loss, fp32_logits = _run_fp32_reference(reference, adapted, ids)
        adapter = AdapterInfo(
            type=adapted.active_peft_config.peft_type.value,
            base_model=files.base.name,
            base_revision=files.base.revision,
        )
        model = merge_adapter(adapted, files.name, ids[:, :ADAPTER_CHECK_TOKENS], fp32_logits)
        return _PreparedModel(Pretrained(model), adapter, fp32_loss if measure_shift else None)
