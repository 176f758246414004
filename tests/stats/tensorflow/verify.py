"""Has TensorFlow's own classes read what job.c wrote. scripts/check-tensorflow runs it."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

RANKS = 2
STEPS = 2
GRADIENT_BYTES = 4096 * 4

# By name, so that the type checker needs no TensorFlow.
tensorflow = import_module("tensorflow")
descriptor_pb2 = import_module("google.protobuf.descriptor_pb2")
descriptor_pool = import_module("google.protobuf.descriptor_pool")
StepStats = import_module("tensorflow.core.framework.step_stats_pb2").StepStats
RunMetadata = import_module("tensorflow.core.protobuf.config_pb2").RunMetadata
MemoryDump = import_module("tensorflow.core.protobuf.bfc_memory_map_pb2").MemoryDump
Timeline = import_module("tensorflow.python.client.timeline").Timeline


def parse(message_class: Any, path: Path) -> Any:
    data = path.read_bytes()
    message = message_class.FromString(data)
    if message_class is MemoryDump:
        # A file starts with its origin, as field 1000, and all the rest must be TensorFlow's.
        assert data.startswith(b"\xc2\x3e")
        message = message_class.FromString(data[3 + data[2] :])
    size = message.ByteSize()
    message.DiscardUnknownFields()
    assert message.ByteSize() == size, f"{path} has fields that TensorFlow does not know"
    return message


def files(folder: Path, pattern: str) -> list[Path]:
    found = sorted(folder.glob(pattern))
    assert len(found) == RANKS, f"{len(found)} files match {pattern}"
    return found


def compare_fields(ours: Any, theirs: Any) -> int:
    """Counts the fields, from this message down, that all must be as TensorFlow has them."""
    count = len(ours.fields)
    for field in ours.fields:
        twin = theirs.fields_by_name[field.name]
        assert (field.number, field.type, field.label) == (twin.number, twin.type, twin.label), (
            field.full_name
        )
        if field.enum_type:
            for value in field.enum_type.values:
                assert twin.enum_type.values_by_name[value.name].number == value.number, value.name
        if field.message_type:
            count += compare_fields(field.message_type, twin.message_type)
    return count


def check_schema(path: Path) -> None:
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file:
        pool.Add(file)
    for theirs in RunMetadata.DESCRIPTOR, MemoryDump.DESCRIPTOR:
        ours = pool.FindMessageTypeByName(f"tensorflow.{theirs.name}")
        print(f"{theirs.name}: {compare_fields(ours, theirs)} fields are declared as TensorFlow's")


def check_steps(stats: Any, steps: int) -> None:
    assert len(stats.dev_stats) == steps
    for device in stats.dev_stats:
        (node,) = (node for node in device.node_stats if " = allreduce(" in node.timeline_label)
        assert node.node_name.startswith('gradient "é" = f(?)')
        assert abs(node.all_start_micros / 1e6 - time.time()) < 3600
        assert node.scheduled_nanos <= node.all_start_nanos
        assert 0 <= node.op_start_rel_nanos <= node.op_end_rel_nanos
        tensor = node.output[0].tensor_description
        assert tensorflow.as_dtype(tensor.dtype) == tensorflow.float32
        assert tensorflow.TensorShape(tensor.shape) == [4096]
        assert node.memory[0].allocator_bytes_in_use == GRADIENT_BYTES + 1024

    trace = Timeline(stats).generate_chrome_trace_format(show_memory=True)
    events = json.loads(trace)["traceEvents"]
    slices = [event["name"] for event in events if event["ph"] == "X"]
    assert slices.count("allreduce") == slices.count("reduce") == steps and "unknown" not in slices
    memory = [
        event["args"]["verbena_pool"]
        for event in events
        if event["ph"] == "C" and event["name"] == "verbena_pool"
    ]
    assert max(memory) == GRADIENT_BYTES and memory[-1] == 0, memory
    print(f"  Timeline draws {len(slices)} slices, and up to {max(memory)} bytes of the pool")


def main(folder: Path) -> None:
    print("TensorFlow", tensorflow.__version__)
    check_schema(folder / "schema.pb")
    for pattern, steps in ("*.step_stats.pb", STEPS), ("*.last_step", 1):
        for path in files(folder, pattern):
            print("StepStats parses", path.name)
            check_steps(parse(StepStats, path), steps)
    for path in files(folder, "*.run_metadata"):
        print("RunMetadata parses", path.name)
        run = parse(RunMetadata, path)
        assert run.session_metadata.name and run.session_metadata.version == 7
        check_steps(run.step_stats, 1)
    for path in files(folder, "*.memory_dump.pb"):
        print("MemoryDump parses", path.name)
        dump = parse(MemoryDump, path)
        held = [(chunk.op_name, chunk.requested_size) for chunk in dump.chunk if chunk.in_use]
        assert held == [("gradient", GRADIENT_BYTES)], held
        assert dump.stats.peak_bytes_in_use == GRADIENT_BYTES + 1024
    print("TensorFlow reads it all.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
