"""Refuses a reload that would loosen access, if its files may be only half written.

YAML that is cut short is often still YAML, and nothing about the file tells: a writer that died has closed
it, and a half can be renamed into place. But a cut can do only two things. It drops the last items of the
blocks that are still open at the end, so that they take their defaults; and it shortens a last value that
no line break follows. So those places alone are compared with the earlier versions of the files.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from controller.policy.access import AccessPolicy, Keys, Right, TenantPolicy, digest_of, keys_in
from controller.policy.problems import KeyPath, PolicyError, Problem
from controller.policy.schema import Policy
from controller.policy.tree import Tree

_ACCESS_SECTIONS = ("access", "classes")
_TENANTS = ("access", "tenants")
_RESTRICTIONS = ("name", "may", "weight", "default_class", "classes", "max_requests", "audio_per_minute")
_KEY_REFERENCE = re.compile(r"\w+:[^,]*")  # such as env:NAME, which is no secret
_UNGUESSABLE_LENGTH = 16
_IF_MEANT = "so the file may be half written. If it is whole, end it with the line '...', or restart"


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A policy and its key files, each read once."""

    policy: Policy
    tree: Tree  # empty unless the policy came from a file
    keys: Keys
    key_files: dict[Path, list[str]]


@dataclass(slots=True)
class _FileHistory:
    """What the accepted versions of one file had in them."""

    ends_lines: bool = False  # many editors and most Secrets never end the last line
    key_lengths: dict[bytes, int] = field(default_factory=dict)  # by digest
    values: set[tuple[str, str]] = field(default_factory=set)  # of access's other settings, with their names

    def add_key(self, key: str) -> None:
        self.key_lengths[digest_of(key)] = len(key)

    def doubts_key(self, key: str, least_length: int) -> bool:
        if digest_of(key) in self.key_lengths:
            return False
        return self.ends_lines or len(key) < max(self.key_lengths.values(), default=least_length)

    def doubts_value(self, name: str, value: str) -> bool:
        if (name, value) in self.values:
            return False
        return self.ends_lines or any(each == name and was.startswith(value) for each, was in self.values)


class TruncationGuard:
    """It remembers tenants that have gone, since a slow writer first loses one and then brings half back."""

    def __init__(self, policy: Policy, keys: Keys) -> None:
        self._files: defaultdict[Path | None, _FileHistory] = defaultdict(_FileHistory)  # None: the policy
        self._tenants: dict[str | bytes, TenantPolicy] = {}  # by name and by key
        self._needs_end_marker = False
        self._follow(policy, keys)

    def check(self, new: Snapshot) -> None:
        """Raise PolicyError unless it may become the version in force."""
        if problems := list(self._problems(new)):
            raise PolicyError(new.tree.file, problems)

    def start_from(self, new: Snapshot) -> None:
        """Take it as the version in force."""
        self._follow(new.policy, new.keys)
        self._needs_end_marker = new.tree.has_end_marker
        history = self._files[None]
        history.ends_lines |= new.tree.ends_with_line_break
        for name, value in _access_values(new.tree.data):
            if _is_secret(name, value):
                history.add_key(value)
            else:
                history.values.add((name, value))
        for path, lines in new.key_files.items():
            self._files[path].ends_lines |= not lines[-1]
            for key in keys_in(lines):
                self._files[path].add_key(key)

    def _follow(self, policy: Policy, keys: Keys) -> None:
        self._in_force = policy
        self._tenants.update(keys.items())
        self._tenants.update((tenant.name, tenant) for tenant in policy.access.tenants)

    def _problems(self, new: Snapshot) -> Iterator[Problem]:
        if self._in_force.access.needs_keys and not new.policy.access.needs_keys:
            yield Problem("lists no API key, and may be half written; to let every caller in, restart")
        elif self._in_force.models and not new.policy.models:
            yield Problem("lists no model, and may be half written; to serve the default one, restart")
        elif self._needs_end_marker and not new.tree.has_end_marker:
            yield Problem(f"no longer ends with '...', {_IF_MEANT}")
        else:
            yield from self._shortened(new)
            yield from (Problem(f"is gone, {_IF_MEANT}", path=path) for path in self._dropped(new))

    def _shortened(self, new: Snapshot) -> Iterator[Problem]:
        advice = "with no line break after it, so it may be half written. If it is whole, add one"
        # Any key is tighter than none.
        least_length = _UNGUESSABLE_LENGTH if self._in_force.access.needs_keys else 0
        path, value, history = new.tree.open_path, new.tree.open_value, self._files[None]
        if path and path[0] in _ACCESS_SECTIONS and value:
            name = next(part for part in reversed(path) if isinstance(part, str))
            is_secret = _is_secret(name, value)
            if history.doubts_key(value, least_length) if is_secret else history.doubts_value(name, value):
                yield Problem(f"the file ends in a new value {advice}", new.tree.lines[path], path)
        for file, lines in new.key_files.items():
            if any(self._files[file].doubts_key(key, least_length) for key in keys_in(lines[-1:])):
                yield Problem(f"{file} ends in a new key {advice}")

    def _dropped(self, new: Snapshot) -> Iterator[KeyPath]:
        """The restrictions that a cut could have taken away."""
        before, access, open_path = self._in_force, new.policy.access, new.tree.open_path
        if open_path is None:
            return

        def could_be_cut(*path: str | int) -> bool:
            """Whether the file ends inside this block, or lacks it and ends inside one around it."""
            present = next(path[:n] for n in range(len(path), -1, -1) if path[:n] in new.tree.lines)
            return open_path[: len(present)] == present

        ranked = {name for each in access.tenants for name in (each.default_class, *(each.classes or ()))}
        if could_be_cut("classes") and _loses_ranks(before, new.policy, ranked):
            yield ("classes",)
        header = ("access", "tenant_header")
        if before.access.tenant_header and not access.tenant_header and could_be_cut(*header):
            yield header
        if not could_be_cut(*_TENANTS):
            return
        listed = {tenant.name for tenant in access.tenants}
        gone = takewhile(lambda pair: pair[1].name not in listed, [*enumerate(before.access.tenants)][::-1])
        yield from ((*_TENANTS, index) for index, each in gone if _still_gets_in(each, before.access))
        if access.tenants and could_be_cut(*_TENANTS, index := len(access.tenants) - 1):
            last = access.tenants[index]
            marks = [last.name, *(digest for digest, owner in new.keys.items() if owner is last)]
            earlier = [self._tenants[mark] for mark in marks if mark in self._tenants]
            if not earlier:  # nothing says what its limits were to be, but lost sections point to a cut
                yield from ((name,) for name in sorted(before.model_fields_set - new.policy.model_fields_set))
            for name in _RESTRICTIONS:
                if any(_loosened_by_omission(name, was, last, access) for was in earlier):
                    yield (*_TENANTS, index, name)


def _loses_ranks(before: Policy, new: Policy, tenants_classes: set[str]) -> bool:
    """A class that is not listed ranks with `default`, and so may rise."""
    if "classes" in new.model_fields_set:
        return bool(tenants_classes & (set(before.classes) - set(new.classes)))
    return bool(tenants_classes) and before.classes != new.classes


def _still_gets_in(tenant: TenantPolicy, access: AccessPolicy) -> bool:
    """Whether its callers would still get in, as another tenant and without its restrictions."""
    is_restricted = bool(tenant.model_fields_set - {"name", "keys", "may"})
    delegates = access.tenant_header and any(Right.DELEGATE in access.rights(each) for each in access.tenants)
    return is_restricted and bool(delegates or not access.needs_keys)


def _loosened_by_omission(name: str, was: TenantPolicy, now: TenantPolicy, access: AccessPolicy) -> bool:
    if name in now.model_fields_set or getattr(now, name) == getattr(was, name):
        return False
    if name == "may":
        return not access.rights(now) <= access.rights(was)
    return now.weight > was.weight if name == "weight" else True


def _is_secret(name: str, value: str) -> bool:
    return name == "keys" and not _KEY_REFERENCE.fullmatch(value)


def _access_values(data: object, name: str | None = None) -> Iterator[tuple[str, str]]:
    if isinstance(data, dict):
        for key, value in data.items():
            if name or key in _ACCESS_SECTIONS:
                yield from _access_values(value, key)
    elif isinstance(data, list):
        for item in data:
            yield from _access_values(item, name)
    elif isinstance(data, str) and name:
        yield name, data
