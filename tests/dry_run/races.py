"""Each kind of race fails on the simulated card, and passes with its wait. `make test-races` runs these."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from no_gpu.races import RaceError

from moezoo.distributed.memory import pin

SIZE = 256


@pytest.fixture(autouse=True)
def idle_card():
    torch.cuda.empty_cache()
    yield
    torch.cuda.synchronize()


@pytest.fixture
def side():
    return torch.cuda.Stream()


@pytest.fixture
def slot():
    ones = torch.ones(SIZE, device="cuda")
    torch.cuda.synchronize()
    return ones


@pytest.fixture(params=["allocated", "in place"])
def host(request):
    twos = torch.full((SIZE,), 2.0, pin_memory=request.param == "allocated")
    unpin = pin([twos] * (request.param == "in place"), request)
    yield twos
    unpin()


def copy_on(stream, target, source):
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)


def race(first, then):
    return pytest.raises(RaceError, match=rf"First, .*{first}.*\nThen .*{then}")


def poll(event):
    while not event.query():
        time.sleep(0)


def blocking_copy(stream):
    with torch.cuda.stream(stream):
        torch.ones(2, device="cuda").cpu()


HOST_WAITS = {
    "event": lambda stream: stream.record_event().synchronize(),
    "stream": lambda stream: stream.synchronize(),
    "device": lambda _: torch.cuda.synchronize(),
    "polling": lambda stream: poll(stream.record_event()),
    "blocking copy": blocking_copy,
}
WAITS = HOST_WAITS | {
    "wait_event": lambda stream: stream.record_event().wait(),
    "wait_stream": lambda stream: torch.cuda.current_stream().wait_stream(stream),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_read_waits_for_its_copy(side, slot, host, wait):
    copy_on(side, slot, host)
    with race(r"copy_.* writes \[256\] on stream [1-9].*races.py", r"sum.* reads \[256\] on stream 0.*races.py"):
        slot.sum()
    WAITS[wait](side)
    assert slot.sum().item() == 2 * SIZE


def test_an_event_covers_only_the_work_before_it(side, slot, host):
    early = side.record_event()
    copy_on(side, slot, host)
    early.wait(), early.synchronize(), torch.cuda.current_stream().synchronize(), side.query()
    with race("copy_", "_local_scalar_dense"):
        slot[3].item()


def test_waits_carry_through_a_third_stream(side, slot, host):
    copy_on(side, slot, host)
    (third := torch.cuda.Stream()).wait_stream(side)
    torch.cuda.current_stream().wait_stream(third)
    assert slot.sum().item() == 2 * SIZE


def test_a_refill_waits_for_the_reader(side, slot, host):
    total = slot.sum()
    with race("sum.* reads", "copy_.* writes"):
        copy_on(side, slot, host)
    side.wait_stream(torch.cuda.current_stream())
    copy_on(side, slot, host)
    assert total.item() == SIZE


def test_two_readers_and_interleaved_writers_do_not_race(side, slot):
    with torch.cuda.stream(side):
        slot[::2].add_(slot[::2])
    slot[1::2].zero_()
    with race("add_", "zero_"):
        slot[1::3].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        slot.sum()
    assert slot.sum().item() == SIZE


@pytest.mark.parametrize("is_recorded", [False, True])
def test_freed_memory_keeps_its_reader(side, host, is_recorded):
    with torch.cuda.stream(side):
        weights = host.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    total = weights.sum()
    if is_recorded:
        weights.record_stream(torch.cuda.current_stream())
    del weights
    with torch.cuda.stream(side):
        if is_recorded:
            host.to("cuda", non_blocking=True)
        else:
            with race("sum.* reads", "copy_.* writes"):
                host.to("cuda", non_blocking=True)
    assert total.item() == 2 * SIZE


@pytest.mark.parametrize("wait", HOST_WAITS)
def test_the_host_waits_before_it_reads(side, slot, host, wait):
    copy_on(side, host, slot)
    torch.cuda.current_stream().wait_stream(side)  # which is no wait of the host's
    for read in (torch.sum, torch.clone, lambda x: x[5].item(), lambda x: x * 2):
        with race("copy_.* writes", "reads .* on the host"):
            read(host)
    HOST_WAITS[wait](side)
    assert host.sum() == SIZE


def test_the_host_waits_before_it_refills(side, slot, host):
    copy_on(side, slot, host)
    assert host.sum() == 2 * SIZE
    with race("copy_.* reads", "fill_.* writes .* on the host"):
        host[7:9].fill_(3)
    side.synchronize()
    host.fill_(3)
    assert slot.sum().item() == 2 * SIZE


@pytest.mark.parametrize("then", [copy_on, lambda *_: torch.cuda.synchronize()], ids=["copy", "wait"])
def test_a_refill_from_a_file_is_found_too(side, slot, host, then):
    copy_on(side, slot, host)
    side.synchronize()
    io.BytesIO(b"1234").readinto(host.numpy())
    copy_on(side, slot, host)
    io.BytesIO(b"5678").readinto(host.numpy())
    with race("copy_.* reads", "the host has changed them"):
        then(side, slot, host)
        torch.ones(2)


def test_a_copy_back_to_the_card_waits_for_the_copy_out(side, slot, host):
    copy_on(side, host, slot)
    with race("copy_.* writes", "copy_.* reads"):
        host.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    back = host.to("cuda", non_blocking=True)
    host.copy_(back + 2, non_blocking=True)
    assert back.sum().item() == SIZE and host.sum() == 3 * SIZE


def test_pageable_and_freed_pinned_memory_need_no_wait(slot):
    pageable = torch.zeros(SIZE)
    slot.copy_(pageable, non_blocking=True)
    pageable.fill_(5)
    for value in range(3):
        slot += torch.full((SIZE,), value).pin_memory().to("cuda", non_blocking=True)
    assert pageable.copy_(slot, non_blocking=True).sum() == 3 * SIZE


def test_a_copy_from_another_thread(side, slot, host):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(copy_on, side, slot, host).result()
    with race("copy_", "sum"):
        slot.sum()
    torch.cuda.current_stream().wait_stream(side)
    assert slot.sum().item() == 2 * SIZE


def test_a_copy_from_autograd_waits_for_the_backward_that_reads_the_slot(side, slot, host):
    def backward(wait):
        def refill(_):
            wait()
            copy_on(side, slot, host)

        x = torch.ones(SIZE, device="cuda", requires_grad=True)
        x.register_hook(refill)
        loss = (x * slot).sum()
        torch.cuda.synchronize()
        return torch.autograd.grad(loss, x)[0]

    with race("mul.* reads .*autograd", "copy_.* writes"):
        backward(lambda: None)
    assert backward(lambda: side.wait_stream(torch.cuda.current_stream())).sum().item() == SIZE


def test_a_graph_touches_its_memory_when_it_is_replayed(side, slot, host):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = slot.sum()
    copy_on(side, slot, host)
    with race("copy_", "sum"):
        graph.replay()
    torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert total.item() == 2 * SIZE


def test_a_compiled_kernel_reads_and_writes(side, slot, host):
    double = torch.compile(lambda x: x * 2)
    doubled = double(slot)
    with race("triton.* writes", "copy_.* reads"):
        copy_on(side, host, doubled)
    with race("triton.* reads", "copy_.* writes"):
        copy_on(side, slot, host)
    side.wait_stream(torch.cuda.current_stream())
    copy_on(side, host, doubled)
    side.synchronize()
    assert host.sum() == 2 * SIZE
