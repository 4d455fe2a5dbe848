"""The tensors that the inner optimizer trains: the model's own, or float32 copies on the host."""

from collections.abc import Iterable
from typing import Any

import torch

from averaging.codecs.base import wide
from averaging.tensors.devices import copy_all
from averaging.torch_glue.surroundings import Surroundings

Groups = list[dict[str, Any]]


def groups_of(params: Iterable[Any]) -> Groups:
    listed = list(params)
    if not all(isinstance(each, dict) for each in listed):
        return [{"params": listed}]
    return [
        {**each, "params": [each["params"]] if torch.is_tensor(each["params"]) else [*each["params"]]}
        for each in listed
    ]


class Masters:
    """:param are_apart: copy even those that are float32 on the host already, so that they can change meanwhile."""

    def __init__(
        self, groups: Groups, extras: tuple[torch.Tensor, ...], *, are_offloaded: bool, are_apart: bool
    ) -> None:
        self.parameters: tuple[torch.Tensor, ...] = tuple(each for group in groups for each in group["params"])
        self.model = Surroundings((), self.parameters).model()
        self._copies = {
            each: each.detach().to("cpu", wide(each.dtype), copy=True).requires_grad_(each.requires_grad)
            for each in self.parameters
            if are_offloaded and (are_apart or not each.is_cpu or each.dtype != wide(each.dtype))
        }
        self.groups = [{**group, "params": [self.of(each) for each in group["params"]]} for group in groups]
        self._versions = {each: (each._version, copy._version) for each, copy in self._copies.items()}
        buffers = self.model.buffers() if self.model is not None else ()
        apart = {each: each.detach().clone() for each in [*extras, *buffers]} if are_apart else {}
        self.extras = tuple(apart.get(each, each) for each in extras)
        self.copies = self._copies | apart
        self._extras = list(apart.items())
        self._extra_versions = [copy._version for _, copy in self._extras]

    def of(self, parameter: torch.Tensor) -> torch.Tensor:
        return self._copies.get(parameter, parameter)

    def read_model(self) -> None:
        """Take what the user has written into the model, such as a checkpoint."""
        changed = [each for each in self._copies if each._version != self._versions[each][0]]
        copy_all([self._copies[each] for each in changed], changed)
        self._versions |= {each: (each._version, self._copies[each]._version) for each in changed}
        for parameter, copy in self._copies.items():
            copy.requires_grad_(parameter.requires_grad)
        copy_all([copy for _, copy in self._extras], (own for own, _ in self._extras))
        self._extra_versions = [copy._version for _, copy in self._extras]

    def write_model(self, *, has_stepped: bool) -> None:
        """A step may go through `.data`, which leaves no version behind."""
        changed = [
            each for each, copy in self._copies.items() if has_stepped or copy._version != self._versions[each][1]
        ]
        copy_all(changed, (self._copies[each].to(each.dtype) for each in changed))
        self._versions |= {each: (each._version, self._copies[each]._version) for each in changed}
        for (own, copy), version in zip(self._extras, self._extra_versions, strict=True):
            if copy._version != version:
                copy_all([own], [copy])
