"""A checkpoint as a classifier of token ids."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import gpurun
from gpurun_transformers import TransformerOptions, hub, tokens

_KEY = "model.checkpoint"
_ORIGIN_FILE = "origin.json"


class MeanPooled(nn.Module):
    """A linear classifier of the mean of a text's hidden states.

    It is for a frozen body, whose first token was never taught to sum a text up.
    """

    def __init__(self, body: Any, outputs: int) -> None:
        super().__init__()
        self.config = body.config
        self.base_model = body.get_encoder() if body.config.is_encoder_decoder else body
        self.classifier = nn.Linear(body.config.hidden_size, outputs)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **more: Any) -> Tensor:
        output = self.base_model(input_ids, attention_mask=attention_mask, **more)
        weights = attention_mask[:, :, None]
        mean = (output.last_hidden_state * weights).sum(1) / weights.sum(1).clamp(min=1)
        logits: Tensor = self.classifier(mean)
        return logits


def build(options: TransformerOptions, data: gpurun.DataInfo, context: gpurun.Context) -> nn.Module:
    """Builds the classifier. It loads the checkpoint's weights unless a run's own will follow."""
    config_source, is_mean_pooled = _origin(options, context)
    config = hub.load(AutoConfig, config_source, key=_KEY, offline=context.offline)
    checkpoint_labels = [config.id2label[code] for code in sorted(config.id2label)]
    labels = _output_labels(data)
    _fit_to_data(config, labels, data)
    _forget_kernels(config)

    auto_class: Any = AutoModel if is_mean_pooled else AutoModelForSequenceClassification
    if context.restoring:
        model = hub.untrained(auto_class, config, dtype=torch.float32)
    else:
        model = _pretrained(auto_class, options, config, offline=context.offline)
    if not _knows_the_tokens(model, options, data, context):
        raise gpurun.InputError(
            f"the tokenizer of {data.extra.get('tokenizer')} is not that of {options.checkpoint}. "
            "Leave the key out, and it is the model's.",
            key="dataset.checkpoint",
        )
    if is_mean_pooled:
        model = MeanPooled(model, data.outputs)
    else:
        _reorder_head(model, current=checkpoint_labels, wanted=labels)

    if context.files:
        config.save_pretrained(context.files)
        origin = {"checkpoint": str(options.checkpoint), "is_mean_pooled": is_mean_pooled}
        (context.files / _ORIGIN_FILE).write_text(json.dumps(origin))
    model.register_forward_pre_hook(_mask_padding, with_kwargs=True)
    if options.freeze:
        _freeze(model)
    classifier: nn.Module = model.train()
    return classifier


def _origin(options: TransformerOptions, context: gpurun.Context) -> tuple[str | Path, bool]:
    """Returns where to read the configuration, and whether the head is MeanPooled.

    A restored run keeps its kind of head, and reads its own copy of the configuration unless the
    options name another checkpoint.
    """
    if not (context.restoring and context.files and (context.files / _ORIGIN_FILE).exists()):
        return options.checkpoint, options.freeze
    stored = json.loads((context.files / _ORIGIN_FILE).read_text())
    if stored["checkpoint"] == str(options.checkpoint):
        return context.files, stored["is_mean_pooled"]
    return options.checkpoint, stored["is_mean_pooled"]


def _output_labels(data: gpurun.DataInfo) -> Sequence[str]:
    """Names the outputs by their classes, or else by their numbers."""
    if data.classes and len(data.classes) == data.outputs:
        return data.classes
    return [str(code) for code in range(data.outputs)]


def _fit_to_data(config: Any, labels: Sequence[str], data: gpurun.DataInfo) -> None:
    """Sizes the head, and sets the padding token."""
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: code for code, label in enumerate(labels)}
    config.pad_token_id = data.extra.get("padding_id", config.pad_token_id)
    # A decoder would keep its keys and values, for a next token that never comes.
    config.use_cache = False


def _forget_kernels(config: Any) -> None:
    """Leaves attention and experts to transformers' defaults, which are torch's operations.

    A config.json may name kernels on the hub for them, and the copy that a run keeps does not.
    """
    config._attn_implementation = None
    config._experts_implementation = None


def _pretrained(auto_class: Any, options: TransformerOptions, config: Any, *, offline: bool) -> Any:
    """Loads the checkpoint's weights, and checks that only the head lacks them."""
    model, report = hub.load(
        auto_class,
        options.checkpoint,
        key=_KEY,
        offline=offline,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        # Or each switch between training and evaluation on a GPU asks the hub for kernels.
        use_kernels=False,
    )
    mismatched = [name for name, *_ in report["mismatched_keys"]]
    untrained = [*report["missing_keys"], *mismatched]
    body_prefix = "" if auto_class is AutoModel else f"{model.base_model_prefix}."
    # A masked language model has no pooler, which is part of the head in all but name.
    lacking = [name for name in untrained if name.startswith(body_prefix) and "pooler" not in name]
    if lacking:
        raise gpurun.InputError(
            f"{options.checkpoint} lacks {len(lacking):,} of the weights that its config.json "
            f"describes, such as {min(lacking)}.",
            key=_KEY,
        )
    # They may be views of the mapped file, aligned otherwise than a resumed run's will be.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def _knows_the_tokens(
    model: Any, options: TransformerOptions, data: gpurun.DataInfo, context: gpurun.Context
) -> bool:
    """Tells whether the data set's tokenizer has the model's vocabulary."""
    if data.extra.get("tokens", 0) > model.get_input_embeddings().num_embeddings:
        return False
    if context.restoring or data.extra.get("tokenizer") in (None, str(options.checkpoint)):
        return True
    try:
        tokenizer = hub.load(AutoTokenizer, options.checkpoint, key=_KEY, offline=context.offline)
    except gpurun.Error:
        return True  # A model that was saved without its tokenizer.
    return bool(tokens.vocabulary_digest(tokenizer) == data.extra["vocabulary"])


def _reorder_head(model: nn.Module, *, current: Sequence[str], wanted: Sequence[str]) -> None:
    """Puts the outputs in the data set's order, if the checkpoint knows these classes already."""
    current = [label.casefold() for label in current]
    wanted = [label.casefold() for label in wanted]
    if current == wanted or sorted(current) != sorted(set(wanted)):
        return
    order = [current.index(label) for label in wanted]
    linear_layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    for parameter in linear_layers[-1].parameters():
        parameter.data = parameter.data[order]


def _mask_padding(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Adds the attention mask to a call that gives only the ids."""
    if len(arguments) != 1 or "attention_mask" in keywords or model.config.pad_token_id is None:
        return None
    mask = arguments[0] != model.config.pad_token_id
    return arguments, keywords | {"attention_mask": mask.long()}


def _freeze(model: Any) -> None:
    """Freezes the body, and tells gpurun which child is the head."""
    model.base_model.requires_grad_(False)
    model.register_forward_pre_hook(_disable_dropout_while_frozen)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    model.gpurun_head = min(name.partition(".")[0] for name in trained)


def _disable_dropout_while_frozen(model: Any, arguments: object) -> None:
    is_frozen = not any(parameter.requires_grad for parameter in model.base_model.parameters())
    for child in model.children():
        child.train(model.training and not is_frozen)
