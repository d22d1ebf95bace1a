"""``TorchModel``: the user's module as a model that sparktrain trains."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from sparktrain import checks
from sparktrain.data.dataset import Rows
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.preprocessing import Preprocess
from sparktrain.data.encoding.schema import IdNeeds, Needs, by_name, column_names
from sparktrain.data.heads.tensors import TensorLabels
from sparktrain.data.heads.unlabelled import Unlabelled
from sparktrain.models.base import Model, Network, OptimizerOfModule, Values
from sparktrain.models.change import Change
from sparktrain.models.row_table import RowTable
from sparktrain.models.signature import Signature
from sparktrain.models.stored import StoredTorchModel
from sparktrain.optim.base import Optimizer
from sparktrain.optim.groups import require_matches
from sparktrain.randomness import generator
from sparktrain.torch import calling, class_names, devices, losses, modules, saving, tables
from sparktrain.torch.base import ModuleModel
from sparktrain.torch.copying import cloning
from sparktrain.torch.devices import CPU, RandomStream, choose_device
from sparktrain.torch.export.module import rescale
from sparktrain.torch.export.outputs import rescalings
from sparktrain.torch.networks.network import TorchNetwork
from sparktrain.torch.networks.unlabelled import UnlabelledNetwork
from sparktrain.torch.recipe import ModuleRecipe
from sparktrain.torch.trial.steps import try_out
from sparktrain.torch.trial.weights import replaced_weights
from sparktrain.torch.wrappers import uncompiled_name

_SIZES = "vocabulary_sizes"
_TASKS = ("classification", "regression")


class TorchModel(ModuleModel):
    """Any ``torch.nn.Module``. Training starts from a float32 copy of it, so the module itself is never changed.

    Args:
        module: A module, or a function that builds one and is called under the fit's seed. A function with two
            required parameters gets the width of the encoded features and the number of classes or targets. One with
            a parameter ``vocabulary_sizes``, or with just one, gets a dict of how many indices each input of ids has.
        loss: A function of the outputs and the labels; by default cross-entropy or mean squared error. For named
            labels: a dict of such functions, whose results are added, or one function of the two dicts.
        task: ``"classification"`` or ``"regression"``; for named labels, also a dict of them. By default it is
            regression for torch's regression losses, and otherwise classification.
        output: Picks the outputs from what the module returns: a key, an attribute, an index or a function.
            ``"logits"`` is found without it. With ``label=None``, it picks a vector to predict for each row.
        device: ``"auto"`` is the worker's GPU if it was given one, and else the CPU. Or ``"cpu"`` or ``"cuda"``.
        autocast: ``"bfloat16"`` runs the forward pass in that type. Parameters and the loss stay float32.
        preprocess: A function from a dict of some rows' raw columns to the module's inputs, as a dict of arrays or
            one array. If it has a parameter ``random``, it augments: it gets a NumPy generator for each minibatch of
            training, and ``None`` otherwise.
        shared_ids: The names of inputs whose ids get the same indices, such as a history and a candidate. Or several
            such lists.
        micro_batch_size: Run at most this many rows at once, and accumulate their gradients into the minibatch's step.

    Example:
        >>> from torch import nn
        >>> from sparktrain.torch import TorchModel
        >>> def build(width, classes):
        ...     return nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, classes))
        >>> rows = {"x": [1, 2, 8, 9] * 25, "label": ["low", "low", "high", "high"] * 25}
        >>> fitted = st.ParallelWrapper(num_workers=2, seed=0).fit(TorchModel(build), rows, epochs=10)
        >>> fitted.predict({"x": [3, 7]}).tolist()
        ['low', 'high']
    """

    def __init__(
        self,
        module: nn.Module | Callable[..., nn.Module],
        *,
        loss: losses.Loss | Mapping[str, losses.Loss] = None,
        task: str | Mapping[str, str] | None = None,
        output: calling.Output = None,
        device: str | torch.device = "auto",
        autocast: str | None = None,
        preprocess: Preprocess | None = None,
        shared_ids: Sequence[str] | Sequence[Sequence[str]] = (),
        micro_batch_size: int | None = None,
    ) -> None:
        modules.require_no_keras(module)
        if not (preprocess is None or callable(preprocess)):
            raise TypeError(f"preprocess must be a function of a dict of columns, but it is {preprocess!r:.80}.")
        if not callable(module):
            raise TypeError(
                f"module must be a torch.nn.Module or a function that builds one, but it is {module!r:.80}."
            )
        by_head = {name: losses.checked(function) for name, function in by_name(loss).items()}
        is_known = all(function is None or losses.has_reduction(function) for function in by_head.values())
        self._is_task_a_guess = task is None and not is_known
        if task is None:
            guessed = {name: losses.task_of(function) for name, function in by_head.items()}
            task = guessed.get(None) or guessed
        for head_task in task.values() if isinstance(task, Mapping) else [task]:
            checks.one_of("task", head_task, _TASKS)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(device)):
            raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N", but it is {device!r}.')
        if isinstance(module, nn.Module):
            losses.require_no_parameters(by_head.values(), module)
        if autocast is not None:
            autocast = checks.one_of("autocast", str(autocast).removeprefix("torch."), ["bfloat16"])
        super().__init__(
            module,
            loss=by_head if isinstance(loss, Mapping) else by_head[None],
            task=task,
            output=output,
            device=str(device),
            autocast=autocast,
            preprocess=preprocess,
        )
        groups: Any = [shared_ids] if any(isinstance(name, str) for name in shared_ids) else shared_ids
        self.shared_ids = [column_names("shared_ids", group) for group in groups]
        column_names("shared_ids", [name for group in self.shared_ids for name in group], may_be_empty=True)
        if micro_batch_size is not None:
            self.micro_batch_size = checks.whole_number("micro_batch_size", micro_batch_size)

    @classmethod
    def restored(cls, module: Any, **options: Any) -> TorchModel:
        return cls(module, **options)

    def network_type(self, signature: Signature) -> type[TorchNetwork]:
        return UnlabelledNetwork if isinstance(signature.head, Unlabelled) else TorchNetwork

    def seeded(self, random: np.random.Generator) -> AbstractContextManager[None]:
        return RandomStream(CPU, int(random.integers(2**63))).as_default()

    @property
    def needs(self) -> Needs:
        tasks = by_name(self.task)
        of_targets = [loss for name, loss in by_name(self.loss).items() if tasks.get(name) != "classification"]
        scalable = all(map(losses.suits_any_scale, of_targets))
        return Needs(
            self.task,
            kinds=("numbers", "sparse", "tensor"),
            is_task_a_guess=self._is_task_a_guess,
            may_scale_targets=scalable,
            ids=IdNeeds(min_count=2),
            preprocess=self.preprocess,
            shared_ids=self.shared_ids,
            may_have_own_loss=self.loss is None,
        )

    @property
    def recipe(self) -> type[ModuleRecipe]:
        return ModuleRecipe

    def table_of(self, column: str) -> str | None:
        return next((names[0] for _, own, names, _ in self.id_inputs if own == column and names), None)

    @property
    def growing_inputs(self) -> list[str]:
        return [name for name, _, _, can_grow in self.id_inputs if can_grow]

    def rows_of_features(self, change: Change) -> None:
        return None

    def with_dense_embeddings(self) -> TorchModel:
        model = copy.copy(self)
        model.row_tables = self.row_tables or []
        return model

    def without_weights(self) -> TorchModel:
        if not isinstance(self.module, nn.Module):
            return self
        return self._with_clone(self.module, lambda _, tensor: modules.placeholder_for(tensor))

    def without_trained_values(self) -> AbstractContextManager[None]:
        return replaced_weights(self.module, modules.placeholder_for)

    @property
    def local_gpus(self) -> int:
        return torch.cuda.device_count() if self.device in ("auto", "cuda") else 0

    @property
    def frozen_size(self) -> int:
        return sum(weights.numel() for weights in modules.frozen_parameters(self.module).values())

    def on_cpu(self) -> TorchModel:
        model = copy.copy(self)
        model.device = "cpu"
        return model

    def for_scoring(self) -> TorchModel:
        return self if self.device in ("auto", "cpu") or devices.is_present(self.device) else self.on_cpu()

    def with_own_module(self, signature: Signature) -> TorchModel:
        """This model with a float32 module on the CPU that nothing else refers to."""
        module = self.module if isinstance(self.module, nn.Module) else _built(self.module, signature)
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                "The module is TorchScript, which cannot be pickled. Pass the module that it was made from."
            )
        losses.require_no_parameters(by_name(self.loss).values(), module)
        placeholders = self.row_tables if module is self.module and self.row_tables else ()

        def own(name: str, tensor: torch.Tensor) -> torch.Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else None
            return tensor.to(CPU, dtype, copy=name not in placeholders)

        return self._with_clone(module, own)

    def with_classes(self, encoder: Encoder, seed: int) -> tuple[Model, Encoder]:
        """Put the classes in the order of a pretrained head. A function's module is built here, as it may name them."""
        if (labels := encoder.class_labels) is None:
            return self, encoder
        with self.seeded(generator(seed, "initialize")):
            model = self if isinstance(self.module, nn.Module) else self.with_own_module(Signature.of(encoder))
        return model, replace(
            encoder, labels=[replace(labels, classes=class_names.in_heads_order(model.module, labels))]
        )

    def bind(self, signature: Signature, sample: Rows, seed: int) -> TorchModel:
        """Build or copy the module, and try it on two rows, so that a mismatch shows before the first round."""
        if isinstance(self.loss, Mapping) and set(self.loss) != set(signature.heads or ()):
            raise ValueError(f"loss names the outputs {list(self.loss)}. Pass label= a dict with those same keys.")
        with self.seeded(generator(seed, "initialize")):
            bound = self.with_own_module(signature)
            try_out(bound, self.network_type(signature), signature, sample, seed)
        return bound

    def with_outputs(self, encoder: Encoder) -> Encoder:
        heads = encoder.heads
        for name, head in heads.items():
            if isinstance(head, TensorLabels):
                heads[name] = replace(head, width=self.output_widths[name])
            elif isinstance(head, Unlabelled):
                heads[name] = replace(head, predicts=self.output is not None)
        return replace(encoder, labels=list(heads.values()))

    def build(self, signature: Signature, *, gpu: int | None = None) -> Network:
        return self.network_type(signature)(self, signature, choose_device(self.device, gpu))

    def trained_module(self, signature: Signature, values: Values, tables: Sequence[RowTable] = ()) -> nn.Module:
        """A new module with those values, on the CPU and in eval mode."""
        network = self.network_type(signature)(self, signature, CPU)
        network.load(values)
        network.attach({table.name: table.values for table in tables})
        return cloning.clone(network.module, lambda name, tensor: tensor.clone()).module.eval()

    def to_torch(self, encoder: Encoder, values: Values, tables: Sequence[RowTable], calibration: object) -> nn.Module:
        """The trained module, with the classes' names, the targets' units and any calibration."""
        module = self.trained_module(Signature.of(encoder), values, tables)
        if encoder.class_labels is not None:
            class_names.name_classes(module, encoder.class_labels.values)
        if by_head := rescalings(encoder, self.readings, calibration):
            rescale(module, by_head, self.output, encoder.label_names, encoder.centre)
        return module

    @contextmanager
    def limit_threads(self, threads: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def require_optimizer(self, optimizer: Optimizer | OptimizerOfModule) -> None:
        if isinstance(optimizer, Optimizer) and isinstance(self.module, nn.Module):
            names = map(uncompiled_name, modules.trained_parameters(self.module))
            require_matches(optimizer.groups or (), [name for name in names if name not in (self.row_tables or ())])

    def require_trainable(self) -> None:
        if self.has_lost_its_loss:
            raise ValueError("The model was loaded without its loss. Load it with module=TorchModel(module, loss=...).")

    def stored(self) -> StoredTorchModel:
        return saving.store(self)

    def __repr__(self) -> str:
        return f"TorchModel({getattr(self.module, '__name__', type(self.module).__name__)}, task={self.task!r})"


def _built(function: Callable[..., nn.Module], signature: Signature) -> nn.Module:
    """Call the user's function with the sizes that its parameters ask for."""
    parameters, vocabularies = dict(inspect.signature(function).parameters), tables.vocabulary_sizes(signature)
    keywords = {_SIZES: vocabularies} if parameters.pop(_SIZES, None) else {}
    required = [parameter for parameter in parameters.values() if parameter.default is parameter.empty]
    positions = sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in required)
    arguments = {1: (vocabularies,), 2: (signature.inputs, signature.classes or signature.outputs)}.get(positions, ())
    module = function(*arguments, **keywords)
    modules.require_no_keras(module)
    checks.instance("What the module's function returns", module, nn.Module, "a torch.nn.Module")
    return module
