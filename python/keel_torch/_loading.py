"""Checks a saved optimizer against a live one, and changes neither."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from . import _state
from ._binding import ParamGroup, Rule
from ._settings import StateName
from ._tensors import parameter_names, parameters_in


def check_keys(saved: dict[str, Any]) -> None:
    for key in {"state", "param_groups"} - saved.keys():
        raise ValueError(f"keel: that is no optimizer's state_dict: it has no {key!r}")


def groups_of(
    optimizer: torch.optim.Optimizer, saved: dict[str, Any], required: Sequence[str]
) -> list[ParamGroup]:
    """The saved groups, with the optimizer's defaults for the settings that they lack."""
    ours, theirs = (
        [len(group["params"]) for group in groups]
        for groups in (optimizer.param_groups, saved["param_groups"])
    )
    if ours != theirs:
        raise ValueError(f"keel: the saved groups have {theirs} parameters, but these have {ours}")
    for group in saved["param_groups"]:
        for key in required:
            if key not in group:
                raise ValueError(
                    f"keel: the saved groups have no {key!r}, so they are not from "
                    f"{type(optimizer).__name__}"
                )
    return [{**optimizer.defaults, **group} for group in saved["param_groups"]]


def read_state(
    optimizer: torch.optim.Optimizer,
    saved: dict[str, Any],
    groups: Sequence[ParamGroup],
    rule_for: Callable[[ParamGroup, Tensor], Rule],
    kind: StateName,
    states: dict[Tensor, dict[str, Any]],
    arrays: list[_state.Array],
) -> None:
    """Fills `states`, and lists in `arrays` what must still be copied into them."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = parameters_in(optimizer.param_groups)
    for key in saved["state"].keys() - keys:
        raise ValueError(f"keel: the saved state has an entry {key!r}, which no saved group lists")
    names = parameter_names(optimizer.param_groups)
    types = _state.MASTERS | {_state.AVERAGE: torch.float32}
    owners = [group for group in groups for _ in group["params"]]
    for key, parameter, name, group in zip(keys, parameters, names, owners, strict=True):
        slots = rule_for(group, parameter).slot_names
        given = {k: v for k, v in saved["state"].get(key, {}).items() if v is not None}
        if not given or parameter in states:
            continue
        found = [slot for slot in _state.SLOTS if slot in given]
        if found and found != list(slots):
            raise ValueError(
                f"keel: the saved state of '{name}' has {found}, but "
                f"{type(optimizer).__name__} keeps {list(slots)}"
            )
        state = states[parameter] = {}
        for field, value in given.items():
            if field == "step":
                if not 0 <= float(value) < 2**53:
                    raise ValueError(f"keel: the saved step of '{name}' is {float(value)}")
                state[field] = torch.tensor(int(value), device="cpu")
            elif field in slots or field in types:
                _state.check_shape(name, parameter, f"saved {field}", value)
                if value.dtype == torch.uint8:
                    raise ValueError(f"keel: the saved {field} of '{name}' is uint8, not values")
                dtype = types.get(field, _state.slot_type(kind))
                array = _state.Array(parameter, state, field, dtype, value)
                if value is optimizer.state.get(parameter, {}).get(field) and _state.fits(array):
                    state[field] = value
                else:
                    arrays.append(array)
            else:
                state[field] = deepcopy(value)
