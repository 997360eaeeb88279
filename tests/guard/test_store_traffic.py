"""The store's traffic is linear in the ranks: 256 of them, each a thread with a connection to a real store.

How often a rank polls depends on the machine, so the bounds are for each rank and for each poll.
"""

import collections
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from gradsync._guard import rendezvous
from gradsync._guard.disagreement import compare_reports
from gradsync._guard.handshake import Handshake
from gradsync._guard.lost_ranks import find_lost_ranks, lost_rank_search_has_begun
from gradsync._guard.rank_store import RankStore
from gradsync._transport.store import tcp_store
from gradsync._transport.timed_store import TimedStore

SIZE = 256


def size_of(value):
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, str | bytes) else 8


class CountingStore:
    def __init__(self, store, traffic):
        self.store, self.traffic = store, traffic

    def __getattr__(self, name):
        def request(*args):
            reply = getattr(self.store, name)(*args)
            self.traffic.append(size_of([args, reply]))
            return reply

        return request


@pytest.fixture
def connections():
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    _server = tcp_store(host, port, is_master=True, master_listen_fd=listener.detach())
    with ThreadPoolExecutor(32) as pool:
        clients = list(pool.map(lambda _: tcp_store(host, port), range(SIZE)))
    yield clients  # noqa: PT022  (the server must live until then)


def test_256_ranks_meet_shake_hands_disagree_and_find_a_lost_one(connections):
    traffic, polls, local = [], [], threading.local()
    polling = RankStore.polling

    def counted_polling(store, seconds):
        for waited in polling(store, seconds):
            polls.append(store.rank)
            yield waited

    def on_all_ranks(fn):
        traffic.clear(), polls.clear()
        with mock.patch.object(RankStore, "polling", counted_polling), ThreadPoolExecutor(SIZE) as pool:
            results = list(pool.map(fn, range(SIZE)))
        print(fn.__name__, len(traffic), "requests,", sum(traffic), "bytes,", len(polls), "polls")
        assert len(traffic) <= 14 * SIZE + 3 * len(polls)
        assert sum(traffic) <= 2000 * SIZE + 400 * len(polls)  # Reading all ranks' keys takes 15,000.
        return results

    def meet(rank):
        local.host = f"host {rank // 8}"
        timed = TimedStore(lambda: CountingStore(connections[rank], traffic), 120)
        return Handshake(rendezvous.meet(timed, rank, range(SIZE)))

    _, pid = rendezvous.this_process()
    with mock.patch.object(rendezvous, "this_process", side_effect=lambda: (local.host, pid)):
        handshakes = on_all_ranks(meet)

    def agree(rank):
        return handshakes[rank].offer(1, "new", {}, None, lambda: None)

    def ask(rank):
        if rank % 2:
            return handshakes[rank].announce(2)
        return handshakes[rank].ask(2, {"loss": "none"}, {"loss": "plain"}, lambda: None)

    def disagree(rank):
        report = {"leaves": {"'w'": "wide" if rank == 77 else "narrow"}}
        return str(compare_reports(handshakes[rank].store, 2, report, 60, None))

    def wait_and_lose_a_rank(rank):
        store = handshakes[rank].store
        if rank == 100:
            return store.leave()
        handshakes[rank].announce(3)
        if rank != 99:
            assert any(lost_rank_search_has_begun(store) for _ in store.polling(60))
        return str(find_lost_ranks(store, 3, 0))[:15]

    assert set(on_all_ranks(agree)) == {(True, False)}
    assert on_all_ranks(ask)[::2] == [[{"loss": "none"}, {"loss": "plain"}]] * (SIZE // 2)
    [message] = set(on_all_ranks(disagree))
    assert "narrow on ranks 0-76, 78-255, wide on rank 77" in message
    assert collections.Counter(on_all_ranks(wait_and_lose_a_rank)) == {"Rank 100 exited": SIZE - 1, None: 1}
