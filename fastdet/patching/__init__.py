"""Routes the hot calls of torchvision, MMDetection, Ultralytics and transformers to fastdet's ops."""

import importlib.util
from collections.abc import Sequence

from fastdet.errors import FastdetError
from fastdet.patching import hosts as _hosts
from fastdet.patching.hosts import HOSTS, Host

__all__ = ["Patch", "patch", "unpatch"]


class Patch:
    """What `patch` did, kept up to date as more of a host is imported. As a context manager it is undone at the end.

    Args:
        names: The hosts, which `patch` has checked.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._started = _hosts.start(names)
        self._hosts = [_hosts.active[name] for name in dict.fromkeys(names)]

    @property
    def replaced(self) -> list[str]:
        """The full names of what is replaced at this moment."""
        return [change.name for host in self._hosts for change in host.changes]

    @property
    def refused(self) -> dict[str, str]:
        """For each host that does not fit and is left wholly as it was, the reason."""
        return {host.name: host.refusal for host in self._hosts if host.refusal}

    def undo(self) -> None:
        """Restores the hosts that this call patched. Those that an earlier call patched stay so."""
        _hosts.stop(self._started)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return "\n".join(f"{host.name}: {_state(host)}" for host in self._hosts) or "no host is installed"


def patch(*hosts: str) -> Patch:
    """Routes other libraries' hot calls to fastdet, before or after they are imported. A repeated call adds nothing.

    A call that fastdet does not cover goes to the original. A host that does not fit is left as it is, with a warning.

    Args:
        *hosts: Any of `"mmdet"`, `"torchvision"`, `"transformers"` and `"ultralytics"`. These are imported at once. By
            default every installed one is patched, each when the program imports it.

    Returns:
        What was replaced, with the means to undo it.
    """
    result = Patch(installed(hosts))
    for name in hosts:
        _hosts.active[name].import_parts()
    return result


def unpatch(*hosts: str) -> None:
    """Restores the `hosts`, named as for `patch`. By default, all that are patched."""
    _require_known(hosts)
    _hosts.stop(host for name, host in _hosts.active.items() if name in hosts or not hosts)


def installed(names: Sequence[str]) -> list[str]:
    """The `names`, which must be those of installed hosts, or with none given every installed host."""
    _require_known(names)
    found = [name for name in names or HOSTS if importlib.util.find_spec(HOSTS[name])]
    if missing := [name for name in names if name not in found]:
        raise FastdetError(f"cannot patch {missing[0]}: the package {HOSTS[missing[0]]} is not installed")
    return found


def _require_known(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in list(HOSTS)]:
        raise FastdetError(f"there is no patch for {unknown[0]!r}; the hosts are {', '.join(HOSTS)}")


def _state(host: Host) -> str:
    if host.refusal:
        return f"not patched, as {host.refusal}"
    if host.stopped:
        return "restored"
    return "".join(f"\n  {change.name}" for change in host.changes) or "waits for its import"
