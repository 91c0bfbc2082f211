"""Compares only a batch's own rows of the stores that are too large to compare whole."""

import bisect
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from loadtune.pipeline.source import ReadError, Source, length_of
from loadtune.state.graph.cells import is_under
from loadtune.state.graph.stores import Comparison, ContainerStore, StateStore
from loadtune.state.graph.walk import Graph
from loadtune.state.values import arrays
from loadtune.state.values.digest import digest_of
from loadtune.system.clock import perf_counter

# For each store that reading uses only at a sample's own row: the path of the store that gives
# that row for a key, or BY_KEY where the key is the row.
RowRules = dict[str, str]
BY_KEY = ""
# A frame's attributes that lead to the same rows, and those that tell nothing of any row.
_INDEXERS = ("iloc", "loc", "at", "iat", "values")
_DESCRIPTIONS = ("shape", "dtype", "dtypes", "ndim", "size", "columns", "device")
_PART_NUMBER = re.compile(r"\.datasets\[\d+\]")
# Stands for a use of a store that may read any of its rows.
_UNKNOWN_USE = object()
# Rule of thumb: enough samples to meet a random branch, if they are quick.
_LEARNING_SECONDS = 0.05
# Rule of thumb: an array with longer rows holds data, and not the places of data.
_MOST_INDEX_FIELDS = 64


class _SampleUses(NamedTuple):
    """What reading one sample used of the large stores."""

    # As the sampler would give it.
    item: object
    # By the path of each store.
    rows: dict[str, list[object]]


class BatchRows:
    """Finds the rows of large stores that a batch's keys lead to, and learns the rules for it."""

    def __init__(self, graph: Graph, source: Source) -> None:
        self._graph = graph
        self._source = source
        self._stores = {store.location.path: store for store in graph.stores}
        wrappers = (node for node in graph.nodes if type(node.item) in (Subset, ConcatDataset))
        inner = {id(part) for node in wrappers for part in _parts_of(node.item)}
        self._datasets = {id(node.item): node for node in graph.nodes if id(node.item) in inner}
        paths = ["dataset", *(node.path for node in self._datasets.values())]
        # For each store, the path of the dataset whose keys index it.
        self._owners = {
            path: max((above for above in paths if is_under(path, above)), key=len, default="")
            for path in self._stores
        }

    def digests(self, rules: RowRules, keys: Any) -> dict[str, int]:
        """For each store in `rules`, the digest of the batch's rows."""
        digests = {path: store.digest_rows(rows) for path, store, rows in self._rows(rules, keys)}
        return digests | _key_digest(keys)

    def compare(self, rules: RowRules, keys: Any) -> tuple[dict[str, int], Comparison]:
        """Returns `digests`, and a function that gives what has changed in those rows since."""
        digests = _key_digest(keys)
        comparisons = []
        for path, store, rows in self._rows(rules, keys):
            digests[path], comparison = store.compare_rows(rows)
            comparisons.append(comparison)
        return digests, lambda: [cell for compare in comparisons for cell in compare()]

    def members(self, rules: RowRules, keys: Any) -> list[list[Any]]:
        """For each container in `rules`, the batch's own members."""
        found = self._rows(rules, keys)
        return [store.values_at(rows) for _, store, rows in found if type(store) is ContainerStore]

    def learn(self, large: Mapping[str, StateStore], items: Sequence[object]) -> RowRules:
        """Returns a rule for each of the `large` stores that is seen to be read by row.

        It reads samples with a recorder in place of each store, so call it only on a copy.
        """
        uses = {path: _Uses() for path in large}
        try:
            seen = self._record(large, items, uses)
        except ReadError:
            # Some code has refused a recorder, so what the rest would have used is unknown.
            return {}
        found = {path: self._rule_for(path, seen) for path in large if uses[path].is_touched}
        rules = {path: rule for path, rule in found.items() if rule is not None}
        # The parts of a ConcatDataset that these samples did not reach are read as their like are.
        proved = {self._kind_of(path) for path, rule in rules.items() if rule == BY_KEY}
        unread = (path for path in large if path not in found and self._kind_of(path) in proved)
        return rules | dict.fromkeys(unread, BY_KEY)

    def _record(
        self, large: Mapping[str, StateStore], items: Sequence[object], uses: Mapping[str, "_Uses"]
    ) -> list[_SampleUses]:
        deadline = perf_counter() + _LEARNING_SECONDS
        seen = []
        with contextlib.ExitStack() as stack:
            for path, store in large.items():
                if not self._graph.replace(store.item, _Recorder(store.item, uses[path]), stack):
                    uses[path].note(_UNKNOWN_USE)
            for item in items:
                self._source.collate_some(self._source.read(item))
                seen.append(_SampleUses(item, {path: uses[path].take() for path in large}))
                if len(seen) > 1 and perf_counter() > deadline:
                    break
            # A store that only gives the dataset's length counts as used, though no row of it is.
            length_of(self._source.dataset)
        return seen

    def _rule_for(self, path: str, seen: list[_SampleUses]) -> str | None:
        """The first rule that covers each row that these samples used of the store."""
        samples = [(self._keys_by_owner(each.item), set(each.rows[path])) for each in seen]
        if any(_UNKNOWN_USE in used for _, used in samples):
            return None
        rules = self._possible_rules(path)
        if not any(used for _, used in samples):
            return BY_KEY if BY_KEY in rules else None
        for rule in rules:
            if all(used <= set(self._keys(path, rule, keys)) for keys, used in samples):
                return rule
        return None

    def _possible_rules(self, path: str) -> list[str]:
        """The rules that the store could follow, the likeliest first."""
        others = {other: store for other, store in self._stores.items() if other != path}
        indexes = [other for other, store in others.items() if _could_be_index(store)]
        store = self._stores[path].item
        owners = self._inner_owners(path)
        length = length_of(owners[0] if owners else self._source.dataset)
        if isinstance(store, dict) or length in (None, length_of(store)):
            return [BY_KEY, *indexes]
        if (length_of(store) or 0) > (length or 0):
            return [*indexes, BY_KEY]
        # The first keys may be their own rows by chance, as under `index % length`.
        return indexes

    def _inner_owners(self, path: str) -> list[object]:
        """The datasets inside torch's wrappers whose keys index this store."""
        return [node.item for node in self._datasets.values() if node.path == self._owners[path]]

    def _kind_of(self, path: str) -> tuple[str, tuple[type, ...]]:
        """What this store has in common with its like in other parts of a ConcatDataset."""
        return _PART_NUMBER.sub(".datasets[*]", path), tuple(map(type, self._inner_owners(path)))

    def _rows(self, rules: RowRules, keys: Any) -> Iterator[tuple[str, StateStore, list[Any]]]:
        by_owner = self._keys_by_owner(keys) if rules else {}
        for path, rule in rules.items():
            if (store := self._stores.get(path)) is None:
                continue
            if rows := store.rows_at(self._keys(path, rule, by_owner)):
                yield path, store, rows

    def _keys(self, path: str, rule: str, by_owner: dict[str, list[Any]]) -> list[Any]:
        """The keys with which the batch indexes this store, by `rule`."""
        if rule == BY_KEY:
            return by_owner.get(self._owners[path], [])
        if (index := self._stores.get(rule)) is None:
            return []
        values = index.values_at(index.rows_at(self._keys(rule, BY_KEY, by_owner)))
        fields = (field for value in values for field in _fields(value))
        return _plain_keys(list(fields))

    def _keys_by_owner(self, keys: Any) -> dict[str, list[Any]]:
        """The keys that each dataset inside torch's wrappers gets. The innermost are under ""."""
        is_batch = self._source.batched and isinstance(keys, list)
        plain = _plain_keys(keys if is_batch else [keys])
        if not self._datasets:
            return {"dataset": plain, "": plain}
        by_owner: dict[str, list[Any]] = {"dataset": plain, "": []}
        for key in plain:
            dataset = self._source.dataset
            while (inner := _passed_on(dataset, key)) is not None:
                dataset, key = inner
                if id(dataset) in self._datasets:
                    by_owner.setdefault(self._datasets[id(dataset)].path, []).append(key)
            by_owner[""].append(key)
        return by_owner


class _Uses:
    """The rows of one store that reading has asked for."""

    def __init__(self) -> None:
        self.is_touched = False
        self._rows: list[object] = []

    def note(self, key: object) -> None:
        """Notes one key, or each of a list."""
        self.is_touched = True
        for row in map(_plain_key, key if type(key) is list else [key]):
            self._rows.append(_UNKNOWN_USE if row is None else row)

    def take(self) -> list[object]:
        """Returns the rows noted since the last call."""
        rows = self._rows
        self._rows = []
        return rows


class _Recorder:
    """Stands in for a store, and notes how it is used. Arithmetic on it raises."""

    def __init__(self, store: Any, uses: _Uses) -> None:
        self._store = store
        self._uses = uses

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._store)

    def __len__(self) -> int:
        self._uses.note([])
        return len(self._store)

    def __getitem__(self, key: Any) -> Any:
        if arrays.is_frame(self._store) and self._store.ndim == 2 and _are_columns(key):
            return _Recorder(self._store[key], self._uses)
        self._uses.note(self._row_of(key))
        return self._store[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._uses.note(self._row_of(key))
        self._store[key] = value

    def __contains__(self, key: Any) -> bool:
        self._uses.note(key if isinstance(self._store, dict) else _UNKNOWN_USE)
        return key in self._store

    def __iter__(self) -> Iterator[Any]:
        self._uses.note(_UNKNOWN_USE)
        return iter(self._store)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._store, name)
        if arrays.is_frame(self._store) and (name in _INDEXERS or arrays.is_frame(value)):
            return _Recorder(value, self._uses)
        if name == "get" and isinstance(self._store, dict):
            return self._get
        self._uses.note([] if name in _DESCRIPTIONS else _UNKNOWN_USE)
        return value

    def _get(self, key: Any, default: Any = None) -> Any:
        self._uses.note(key)
        return self._store.get(key, default)

    def _row_of(self, key: Any) -> Any:
        return key[0] if type(key) is tuple and key and not isinstance(self._store, dict) else key


def _could_be_index(store: StateStore) -> bool:
    """Whether its values could be the rows of another store."""
    own = arrays.arrays_of(store.item) if arrays.has_arrays(store.item) else []
    return all(array[:1].size <= _MOST_INDEX_FIELDS for array in own)


def _parts_of(wrapper: Any) -> list[Any]:
    return [wrapper.dataset] if type(wrapper) is Subset else wrapper.datasets


def _passed_on(dataset: Any, key: Any) -> tuple[Any, Any] | None:
    """The dataset that one of torch's wrappers asks for this key, with the key that it gives."""
    if type(dataset) not in (Subset, ConcatDataset) or type(key) is not int:
        return None
    if not 0 <= key < len(dataset):
        return None
    if type(dataset) is Subset:
        return dataset.dataset, _plain_key(dataset.indices[key])
    part = bisect.bisect_right(dataset.cumulative_sizes, key)
    first_key = dataset.cumulative_sizes[part - 1] if part else 0
    return dataset.datasets[part], key - first_key


def _plain_keys(keys: list[Any]) -> list[Any]:
    if set(map(type, keys)) <= {int, str}:
        return keys
    return [key for key in map(_plain_key, keys) if key is not None]


def _plain_key(key: Any) -> int | str | None:
    """The key as a built-in integer or string, or None if it is of another kind."""
    if type(key) in (int, str):
        return key
    if isinstance(key, np.integer | np.str_) or (isinstance(key, torch.Tensor) and not key.ndim):
        return _plain_key(key.item())
    return None


def _fields(record: object) -> list[object]:
    if type(record) is dict:
        return list(record.values())
    return list(record) if isinstance(record, tuple | list) else [record]


def _are_columns(key: object) -> bool:
    return all(type(name) is str for name in (key if type(key) is list else [key]))


def _key_digest(keys: Any) -> dict[str, int]:
    """A digest of keys that are records, since those are state like any other."""
    first = keys[0] if type(keys) is list and keys else keys
    return {} if _plain_key(first) is not None else {"the sampler's keys": digest_of(keys)}
