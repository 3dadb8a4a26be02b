"""The page table and the scheduler, under a toy model whose next token hashes all that it reads."""

import collections
import math
import random

import pytest

from jgrpo.engines.native.page_table import HybridPageTable, PageTable, WindowedPageTable
from jgrpo.engines.native.scheduler import Draft, Scheduler
from jgrpo.engines.protocol import Request, Response

EOS, LONGEST_PROMPT, LIMIT = 0, 14, 30


def next_token(rank, context):
    return hash((rank, *context)) % 23


def expected(request, index):
    tokens = list(request.responses[index].tokens)
    while len(tokens) < LIMIT and tokens[-1:] != [EOS]:
        tokens.append(next_token((request.id, index), [*request.prompt, *tokens]))
    return tokens


class Toy:
    """Runs a scheduler as the engine does. A cached token is stored with all tokens before it."""

    def __init__(self, pages, size=4, replicas=1, slots=8, burst=3, chunk=4, window=0, twins=0):
        self.pages, self.size, self.slots, self.burst = pages, size, slots, burst
        self.window, self.twins, reach = window, twins, math.ceil((window - 1) / size)
        tables = [
            WindowedPageTable(pages, size, twins=twins, reach=reach)
            if window
            else PageTable(pages, size)
            for _ in range(replicas)
        ]
        self.scheduler = Scheduler(tables, slots=slots, burst=burst, chunk=chunk)
        self.memory = [collections.defaultdict(dict) for _ in range(replicas)]
        self.finished, self.fills = {}, 0

    def submit(self, request):
        for index, response in enumerate(request.responses):
            self.scheduler.add(Draft(request, index, LIMIT, list(response.tokens), []))

    def places(self, replica, page):
        """Where a page is in the memory: in a full layer's pool, and in any windowed layer's."""
        return [page, ("twin", replica.table.twins[page])] if self.window else [page]

    def write(self, replica, memory, pages, position, token):
        """Caches a token, and returns the sequence that the pages hold up to it."""

        def cells(i):
            places = self.places(replica, pages[i // self.size])
            return [
                memory[place][i % self.size] for place in places[: 1 + (i > position - self.window)]
            ]

        context = (*(cells(i)[0][-1] for i in range(position)), token)
        assert all(set(cells(i)) == {context[: i + 1]} for i in range(position))
        for place in self.places(replica, pages[position // self.size]):
            memory[place][position % self.size] = context
        return context

    def advance(self, steps):
        work = self.scheduler.schedule()
        assert self.scheduler.running
        for replica, memory, (fills, copies) in zip(
            self.scheduler.replicas, self.memory, work, strict=True
        ):
            written = [fill.pages[-1] for fill in fills] + [target for _, target in copies]
            written = [place for page in written for place in self.places(replica, page)]
            assert len(set(written)) == len(written)
            self.fills += len(fills)
            for place in written:  # One call writes many pages before it reads any.
                memory[place].clear()
            for tokens, pages, _ in fills:
                for position, token in enumerate(tokens, (len(pages) - 1) * self.size):
                    self.write(replica, memory, pages, position, token)
            for pair in copies:
                self.copy(replica, memory, pair)
            self.check_pages(replica)
            for _ in range(steps):
                for draft in list(replica.running):
                    self.decode(replica, memory, draft)

    def copy(self, replica, memory, pair):
        for source, target in zip(*(self.places(replica, p) for p in pair), strict=True):
            memory[target] = dict(memory[source])

    def decode(self, replica, memory, draft):
        inputs = [*draft.request.prompt, *draft.tokens]
        context = self.write(replica, memory, draft.chain.pages, len(inputs) - 1, inputs[-1])
        draft.tokens.append(next_token(draft.rank, context))
        if draft.tokens[-1] == EOS or len(draft.tokens) == LIMIT:
            self.finished[draft.rank] = draft.tokens
            replica.stop(draft)

    def check_pages(self, replica):
        chains = [draft.chain for draft in replica.running] + list(replica.prompts.values())
        holders = collections.Counter(page for chain in chains for page in chain.pages)
        seen = {page for chain in chains for page in chain.pages[chain.passed :]}
        twins = [self.twins - len(seen)] if self.window else []
        assert replica.table.free == min([self.pages - len(holders), *twins])
        assert len(replica.running) <= self.slots
        for draft in replica.running:
            assert {holders[p] for p in draft.chain.pages[draft.position // self.size :]} == {1}

    def drain(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.advance(self.burst)


class HybridToy(Toy):
    """It also has linear layers, whose state is the whole sequence so far."""

    def __init__(self, pages, *sizes, states):
        super().__init__(pages, *sizes)
        self.states = states
        for replica in self.scheduler.replicas:
            replica.table = HybridPageTable(pages, self.size, twins=states)

    def write(self, replica, memory, pages, position, token):
        context = super().write(replica, memory, pages, position, token)
        before, own = (replica.table.twins[pages[i // self.size]] for i in (position - 1, position))
        assert not position or memory["states"][before] == context[:-1]
        memory["states"][own] = context
        return context

    def copy(self, replica, memory, pair):
        super().copy(replica, memory, pair)
        source, target = replica.table.twins[list(pair)]
        memory["states"][target] = memory["states"][source]

    def check_pages(self, replica):
        super().check_pages(replica)
        chains = [draft.chain for draft in replica.running] + list(replica.prompts.values())
        held = [state for chain in chains for state in chain.states]
        assert sorted(held + replica.table._free_states) == list(range(self.states))


def random_requests(rng):
    def response():
        return Response([rng.randint(1, 2) for _ in range(rng.choice([0, 0, 0, 1, 9]))])

    starts, group = [[], [1] * 5, [1] * 8, [2, 1] * 4], rng.randint(1, 5)
    prompts = (
        rng.choice(starts) + [rng.randint(1, 2) for _ in range(rng.randint(1, 6))]
        for _ in range(12)
    )
    requests = [Request(i, p, [response() for _ in range(group)]) for i, p in enumerate(prompts)]
    return rng.sample(requests, len(requests))


@pytest.mark.parametrize("layers", ["full", "windowed", "linear"])
@pytest.mark.parametrize("seed", range(8))
def test_no_page_leaks_or_has_two_writers_and_no_token_depends_on_the_budget(seed, layers):
    rng, preemptions = random.Random(seed), collections.Counter()
    for _ in range(12):
        requests, size = random_requests(rng), rng.choice([1, 2, 4, 8])
        sizes = size, rng.randint(1, 3), rng.randint(1, 9), rng.randint(1, 4), rng.randint(1, 9)
        least = math.ceil((LONGEST_PROMPT + LIMIT - 1) / size) + 1
        answers = {(r.id, i): expected(r, i) for r in requests for i in range(len(r.responses))}
        for factor in (1, 2, 40):
            twins = least if factor < 40 else factor * least
            window = {"window": rng.randint(1, 12), "twins": twins} if layers == "windowed" else {}
            toy = Toy(factor * least, *sizes, **window)
            if layers == "linear":
                toy = HybridToy(factor * least, *sizes, states=rng.randint(3, 20))
            for request in requests:
                toy.submit(request)
                while rng.random() < 0.6 and (toy.scheduler.running or toy.scheduler.waiting):
                    toy.advance(rng.randint(1, toy.burst))
            toy.drain()
            assert toy.finished == answers
            free = {replica.table.free for replica in toy.scheduler.replicas}
            assert free == {toy.twins or toy.pages}
            preemptions[factor] += toy.scheduler.preemptions
    assert preemptions[1] > 0 == preemptions[40]


def test_a_group_shares_its_prompt_and_prompts_share_their_start():
    toy = Toy(100)
    for number, end in enumerate([[2] * 7, [3] * 7]):
        toy.submit(Request(number, [1] * 8 + end, [Response()] * 4))
    toy.advance(0)
    assert toy.fills == 2 + 2 * 2
    assert [len({d.chain.pages[i] for d in toy.scheduler.running}) for i in range(4)] == [
        1,
        1,
        2,
        8,
    ]


def test_a_hybrids_prompt_is_filled_once_even_for_responses_that_wait_or_go_on():
    toy = HybridToy(100, 4, 1, 2, states=4)
    toy.submit(request := Request(0, [1] * 11, [Response()] * 4 + [Response([2])]))
    toy.drain()
    assert toy.finished == {(0, i): expected(request, i) for i in range(5)}
    assert toy.fills == 3 + 1  # The response that goes on fills its first page again.


def test_the_youngest_response_gives_way_and_is_the_only_one_to_outlast_a_pause():
    toy = Toy(12, burst=1)
    for number in range(6):
        toy.scheduler.add(Draft(Request(number, [1], [Response()]), 0, LIMIT, [], []))
    scheduler, (replica,) = toy.scheduler, toy.scheduler.replicas
    while not scheduler.preemptions:
        scheduler.schedule()
        for draft in replica.running:
            draft.tokens.append(1)
    scheduler.add(Draft(Request(6, [1], [Response()]), 0, LIMIT, [], []))
    scheduler.keep_only_begun()
    assert [draft.request.id for draft in scheduler.running] == [0, 1, 2, 3]
    assert [(d.request.id, len(d.tokens), d.chain.pages) for d in scheduler.waiting] == [
        (4, 8, []),
        (5, 8, []),
    ]


def test_groups_spread_over_the_replicas_and_stay_together():
    toy = Toy(100, replicas=2)
    for number in range(2):
        toy.submit(Request(number, [number + 1] * 9, [Response()] * 4))
    toy.advance(0)
    homes = [{d.request.id for d in replica.running} for replica in toy.scheduler.replicas]
    assert homes == [{0}, {1}]


def test_waiting_prompts_fill_the_rest_of_a_prefill_call():
    toy = Toy(100, slots=2, chunk=7)
    for number in range(6):
        toy.submit(Request(number, [number + 1] * 9, [Response()]))
    toy.advance(0)
    assert toy.fills == 6
    toy.drain()
    assert toy.fills == 12


def test_a_window_lets_long_responses_run_in_few_twins():
    scheduler = Toy(1000, size=2, burst=1, window=4, twins=8 * 5).scheduler
    for number in range(8):
        scheduler.add(Draft(Request(number, [number], [Response()]), 0, 200, [], []))
    for _ in range(199):
        scheduler.schedule()
        for draft in scheduler.running:
            draft.tokens.append(1)
    assert [len(draft.chain) for draft in scheduler.running] == [100] * 8
    assert not scheduler.preemptions


@pytest.mark.parametrize(("twins", "fills"), [(100, 3), (16, 8 + 3)])
def test_a_later_prompt_shares_a_start_that_the_window_has_passed_until_it_is_reused(twins, fills):
    toy = Toy(100, size=2, burst=1, window=3, twins=twins)
    scheduler, start = toy.scheduler, list(range(16))
    scheduler.add(first := Draft(Request(0, start + [20] * 7, [Response()]), 0, LIMIT, [], []))
    for _ in range(LIMIT - 1):
        scheduler.schedule()
        first.tokens.append(1)
    scheduler.add(Draft(Request(1, start + [21] * 7, [Response()]), 0, LIMIT, [], []))
    assert len(scheduler.schedule()[0].fills) == fills
