"""Adds the entries of native/flight_recorder.h to the dumps of PyTorch's flight recorder."""

import json
import pickle
from typing import Any

from .. import _recorder_tools
from . import _native


def _merge(dump: dict[str, Any], ours: list[dict[str, Any]], as_json: bool) -> list[dict[str, Any]]:
    """Describes our groups in the dump, and gives our entries in its form."""
    number, never = (str, 0) if as_json else (int, None)
    first_id = max(map(int, dump["pg_status"]), default=-1) + 1
    ids: dict[str, int] = {}
    for entry in ours:
        name, description = entry["process_group"]
        ranks, last_started, last_completed = entry.pop("group")
        group_id = ids.setdefault(name, first_id + len(ids))
        dump["pg_config"][name] = {"name": name, "desc": description, "ranks": str(ranks)}
        dump["pg_status"][str(group_id)] = {
            "last_enqueued_collective": number(last_started),
            "last_started_collective": number(last_started),
            "last_completed_collective": number(last_completed),
        }
        created, completed = entry["time_created_ns"], entry["time_discovered_completed_ns"]
        entry.update(
            pg_id=group_id,
            op_id=entry["collective_seq_id"],
            p2p_seq_id=0,
            is_p2p=False,
            state="completed" if completed else "started",
            time_discovered_started_ns=created,
            time_discovered_completed_ns=completed or never,
        )
        if completed:
            entry["duration_ms"] = (completed - created) / 1e6
    return ours


def _extend(
    dump: dict[str, Any], as_json: bool, collectives: bool | None, frames: bool, active: bool | None
) -> dict[str, Any]:
    ours = _merge(dump, _native.recorded_collectives(frames), as_json)
    if active:
        ours = [entry for entry in ours if entry["state"] != "completed"]
    if ours and collectives is not False:
        entries = dump.get("entries", []) + ours
        dump["entries"] = sorted(entries, key=lambda entry: entry["time_created_ns"])
    return dump


# The arguments have PyTorch's names, and None stands for its default.
def _extend_json(
    dumped: bytes, includeCollectives: bool | None = None, onlyActive: bool | None = None
) -> bytes:
    dump = _extend(json.loads(dumped), True, includeCollectives, False, onlyActive)
    return json.dumps(dump).encode()


def _extend_pickle(
    dumped: bytes,
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
) -> bytes:
    frames = includeStackTraces is not False
    return pickle.dumps(
        _extend(pickle.loads(dumped), False, includeCollectives, frames, onlyActive)
    )


def _extend_either(dumped: bytes, *arguments: bool | None, **keywords: bool | None) -> bytes:
    is_json = dumped.startswith(b"{")
    return (_extend_json if is_json else _extend_pickle)(dumped, *arguments, **keywords)


def install() -> None:
    _recorder_tools.dump_extenders.append(_extend_either)
    _native.add_debug_handler(_recorder_tools.DEBUG_HANDLER)
