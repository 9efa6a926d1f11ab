"""Builds transformers' own class with lazy weights, and runs it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ckptcore.errors import OptionError, SourceError
from ckptcore.evaluation.child.lazy import Elements, Lazy, read_whole
from ckptcore.evaluation.messages import Blueprint, CannotRun, Read, TakesNoText
from ckptcore.evaluation.probe import CLASSIFIERS, OUTPUTS
from ckptcore.models.check.empty_model import decode_config, parameters_on_meta, tied_names
from ckptcore.models.names.pretrained import OLD_BUFFERS
from ckptcore.tensors.boxes import Box
from ckptcore.util.child import ask_parent, brief
from ckptcore.util.heap import return_free_memory

_IS_VERSION_4 = transformers.__version__.startswith("4.")
# With these keys a config could choose a kernel from the Hub, or another way to load.
_LOADING_KEYS = re.compile(r"quantization_config|_?(attn|experts)_implementation(_internal)?")
_READS_PER_TRIM = 32
_reads = count()


class LazyModel:
    """A model whose matrices are read from the parent process each time that they are used.

    Attributes:
        module: The instance of transformers' class.
        unused: The tensors for which the class has no place.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        device: str,
        dtype: torch.dtype = torch.float32,
        attention: str | None = None,
    ) -> None:
        self._blueprint, self._dtype, self.device = blueprint, dtype, _find_device(device)
        self._tensors = blueprint.published | blueprint.weights
        self.name = blueprint.class_name
        with self._adding_class_name_to_errors():
            self.module = _build(_find_class(blueprint), blueprint.config, attention)
            self.name = type(self.module).__name__
            if self.module.main_input_name != "input_ids":
                raise TakesNoText("it takes no text")
            self.unused = self._find_unused()
            self._attach_weights()
        if self.task == "classifier" and getattr(self.text_config, "pad_token_id", 0) is None:
            self.text_config.pad_token_id = -1  # without one, the class refuses several sequences

    @cached_property
    def text_config(self) -> Any:
        return self.module.config.get_text_config()

    @cached_property
    def task(self) -> str:
        module = self.module
        if self.name.endswith(CLASSIFIERS):
            return "classifier"
        if module.can_generate():
            return "encoder-decoder" if module.config.is_encoder_decoder else "causal"
        return "encoder" if module.get_output_embeddings() is None else "masked"

    @property
    def vocabulary(self) -> int:
        return int(self.text_config.vocab_size)

    def run(self, ids: torch.Tensor, decoder_ids: torch.Tensor | None = None) -> torch.Tensor:
        """Return the logits, or an encoder's last hidden state. The result may be lazy."""
        inputs = {"input_ids": ids}
        if self.module.config.is_encoder_decoder and self.task != "classifier":
            inputs["decoder_input_ids"] = ids if decoder_ids is None else decoder_ids
        with self._adding_class_name_to_errors():
            output = self.module(**{key: each.to(self.device) for key, each in inputs.items()})
        found: torch.Tensor = next((output[name] for name in OUTPUTS if name in output), output[0])
        return found

    @contextmanager
    def _adding_class_name_to_errors(self) -> Iterator[None]:
        try:
            yield
        except CannotRun as error:
            raise type(error)(f"{self.name} cannot be run: {error.cause}.") from error

    def _find_unused(self) -> list[str]:
        wanted, given = self.module.state_dict().keys(), set(self._blueprint.weights)
        if _IS_VERSION_4:  # whose live names are others, wherever the two namings differ
            given &= self._blueprint.published.keys()
        ignored = "|".join((*OLD_BUFFERS, *(self.module._keys_to_ignore_on_load_unexpected or ())))
        return sorted(name for name in given - wanted if not re.search(ignored, name))

    def _attach_weights(self) -> None:
        module = self.module
        ties, head = tied_names(module, self._blueprint.config), module.get_output_embeddings()
        buffers = dict(module.named_buffers(remove_duplicate=False))
        for name, tensor in (buffers | module.state_dict(keep_vars=True)).items():
            aliases = (name, *sorted(ties[name])) if name in ties else ()
            stored = next((alias for alias in aliases if alias in self._tensors), None)
            if stored is None and not tensor.is_meta:  # the class has computed it
                _put(module, name, tensor.to(self.device, self._dtype_for(tensor)))
            else:
                is_head = module.get_submodule(name.rpartition(".")[0]) is head
                _put(module, name, self._weight(stored or name, tensor, is_head))

    def _dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        return self._dtype if tensor.is_floating_point() else tensor.dtype

    def _weight(self, name: str, empty: torch.Tensor, is_head: bool) -> torch.Tensor:
        """Return a lazy weight. A missing one, as of a vision tower, raises only if it is read."""
        shape, dtype = tuple(empty.shape), self._dtype_for(empty)
        is_there = name in self._tensors
        if is_there and (found := self._tensors[name][1]) != shape:
            raise self._misfit(f"{name} is {list(found)}, and its config gives {list(shape)}")
        elements = Elements(partial(self._read, name, dtype), "head" if is_head else "weight")
        weight = Lazy(shape, dtype, self.device, elements)
        # Norms and biases are small, and a recurrent layer uses them once for each token.
        return read_whole(weight) if is_there and len(shape) < 2 else weight

    def _read(self, name: str, dtype: torch.dtype, boxes: list[Box]) -> torch.Tensor:
        if name not in self._tensors:
            raise self._misfit(f"{name} is missing")
        if next(_reads) % _READS_PER_TRIM == 0:
            return_free_memory()
        raw = ask_parent(Read(self._blueprint.number, name, boxes))
        stored = torch.from_numpy(raw).view(getattr(torch, self._tensors[name][0]))
        return stored.to(self.device).to(dtype)

    def _misfit(self, how: str) -> Exception:
        if self._blueprint.is_custom:
            return CannotRun(f"its remote code has other weights than transformers' class ({how})")
        if self._blueprint.is_opaque:
            return CannotRun(f"no rule gives the names of its weights in the loaded model ({how})")
        return SourceError(f"{self._blueprint.url} is no whole {self.name}: {how}.")


def _find_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise OptionError(
            f"The device {name} cannot be used ({brief(error)}).", "Leave out --device."
        ) from error


def _find_class(blueprint: Blueprint) -> Any:
    config = blueprint.config
    model_class = getattr(transformers, blueprint.class_name, None)
    # The Auto classes go by `model_type` alone.
    if model_class is None and "auto_map" not in config:
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type"), "")
        model_class = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        reason = f"transformers {transformers.__version__} has no such class"
        raise CannotRun(reason + (", and remote code is never run" if "auto_map" in config else ""))
    return model_class


def _without_loading_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _without_loading_keys(v) for k, v in value.items() if not _LOADING_KEYS.fullmatch(k)}


def _build(model_class: Any, settings: dict[str, Any], attention: str | None) -> Any:
    config = model_class.config_class.from_dict(decode_config(_without_loading_keys(settings)))
    for holder in (config, config.get_text_config()):
        holder.use_cache = False  # a cache would grow with the number of layers
        holder.output_hidden_states = holder.output_attentions = False
        holder.return_dict = True
    choices = {"dtype": torch.float32, "attn_implementation": attention}
    try:
        if _IS_VERSION_4:  # whose classes compute their buffers only when they are built
            with parameters_on_meta():
                return model_class._from_config(config, **choices).eval()
        with torch.device("meta"):
            # Only the plain loop over the experts takes them one at a time.
            module = model_class._from_config(config, **choices, experts_implementation="eager")
    except ImportError as error:
        raise CannotRun(f"it needs a package that is not installed ({brief(error)})") from error
    _compute_unsaved(module)
    module.tie_weights()
    return module.eval()


def _compute_unsaved(module: Any) -> None:
    """Compute the tensors that no file holds, such as rotary tables, as `from_pretrained` does."""
    saved, never_saved = module.state_dict(), module._keys_to_ignore_on_save or ()
    tensors = (*module.named_buffers(remove_duplicate=False), *module.named_parameters())
    for name, tensor in tensors:
        if name not in saved or name in never_saved:
            _put(module, name, torch.zeros_like(tensor, device="cpu"))
    module.initialize_weights()


def _put(module: Any, name: str, tensor: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    (owner._parameters if leaf in owner._parameters else owner._buffers)[leaf] = tensor
