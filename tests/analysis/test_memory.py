from analysis.building import EPOCH, rows


def allocate(build):
    build.memory("free", 1, address=99, bytes=500)  # allocated before the recording
    build.memory("alloc", 10, address=1, bytes=100, allocator="device", op=build.op("embedding", 5, 15))
    build.memory("alloc", 20, address=2, bytes=70, allocator="device")
    build.memory("free", 30, address=2)
    empty = build.op("aten::empty", 105, 115, build.op("aten::mm", 100, 130))
    build.memory("alloc", 110, address=2, bytes=250, allocator="device", op=empty)
    build.memory("alloc", 111, address=3, bytes=50, allocator="device", op=empty)
    build.memory("free", 140, address=1, bytes=100, allocator="device")
    build.memory("free", 141, address=1, bytes=100, allocator="device")
    build.memory("alloc", 210, address=4, bytes=1, allocator="device")
    for step in range(3):
        build.step(step, 100 * step, 100 * step + 100)


def test_allocations_give_a_level_a_peak_and_its_holders(build):
    allocate(build)
    session = build.load()
    assert list(session.memory_timeline()["bytes"]) == [100, 170, 100, 350, 400, 300, 301]
    assert rows(session.memory_summary()) == [
        (0, 1, "device", False, 400, EPOCH + 111, 301, None, "aten::mm", "aten::mm")
    ]
    assert rows(session.memory_holders(), "name", "bytes", "share", "blocks") == [
        ("aten::mm", 300, 0.75, 2),
        ("embedding", 100, 0.25, 1),
    ]


def test_a_steps_memory_includes_what_earlier_steps_left(build):
    allocate(build)
    session = build.load(steps=2)
    assert list(session.memory_timeline()["bytes"]) == [301]
    assert rows(session.memory_holders(), "name", "bytes") == [("aten::mm", 300), ("(unattributed)", 1)]


def test_samples_are_a_pool_of_their_own_and_blame_lasting_growth(build):
    build.memory("alloc", 0, address=1, bytes=4096, allocator="device")
    for at, (name, level) in enumerate([("a", 100), ("b", 500), ("c", 300), ("d", 900), ("e", 50)], start=1):
        op = build.op(name, 10 * at, 10 * at + 5)
        build.memory("sample", 10 * at, bytes=level, reserved_bytes=1000 + level, allocator="pytorch", op=op)
    session = build.load()
    assert rows(session.memory_summary(), "allocator", "peak_bytes", "last_bytes", "peak_reserved_bytes") == [
        ("device", 4096, 4096, None),
        ("pytorch", 900, 50, 1900),
    ]
    assert rows(session.memory_holders().query("sampled"), "name", "bytes") == [
        ("d", 600),
        ("b", 200),
        ("(before the first sample)", 100),
    ]


def test_an_allocator_with_blocks_and_samples_is_one_pool(build):
    for at, event, address, size, level in [
        (10, "alloc", 1, 30, 130),
        (20, "free", 9, 5, 125),
        (30, "alloc", 2, 50, 175),
    ]:
        op = build.op(f"op{address}", at, at + 1)
        build.memory("sample", at, bytes=level, allocator="pytorch", op=op)
        build.memory(event, at, address=address, bytes=size, allocator="pytorch", op=op)
    session = build.load()
    assert list(session.memory_timeline()["bytes"]) == [130, 125, 175]
    assert rows(session.memory_holders(), "name", "bytes", "blocks") == [
        ("(before the first sample)", 95, None),
        ("op2", 50, 1),
        ("op1", 30, 1),
    ]


def test_processes_that_share_a_device_do_not_share_addresses(build):
    build.memory("alloc", 0, address=1, bytes=10)
    build.memory("alloc", 1, address=1, bytes=20, pid=2)
    build.memory("free", 2, address=1)
    assert rows(build.load().memory_summary(), "pid", "last_bytes") == [(1, 0), (2, 20)]


def test_a_free_without_an_address_ends_the_latest_block_of_its_size(build):
    build.memory("free", 1, bytes=100)  # allocated before the recording
    for at, (name, size) in enumerate([("kept", 100), ("freed", 100), (None, 100), (None, 30), ("last", 150)], 1):
        op = name and build.op(name, 10 * at, 10 * at + 5)
        build.memory("alloc" if name else "free", 10 * at + 1, bytes=size, op=op)
    session = build.load()
    assert list(session.memory_timeline()["bytes"]) == [100, 200, 100, 250]
    assert rows(session.memory_holders(), "name", "bytes") == [("last", 150), ("kept", 100)]


def test_a_tensor_at_the_start_of_a_runtimes_block_is_a_block_of_its_own(build):
    build.memory("alloc", 0, address=8, bytes=1000, allocator="device")
    build.memory("alloc", 1, address=8, bytes=100, allocator="pytorch")
    build.memory("free", 2, address=8, bytes=100, allocator="pytorch")
    build.memory("free", 3, address=8)
    found = rows(build.load().memory_summary(), "allocator", "peak_bytes", "last_bytes")
    assert found == [("device", 1000, 0), ("pytorch", 100, 0)]
