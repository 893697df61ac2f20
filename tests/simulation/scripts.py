"""
Generates scripts, and edits them.

A script is stages of concurrent blocks. Each block gets the text that the stage before made, so any answer that
differs changes later prompts. The script's value is a log of its calls, in the order made.
"""

from dataclasses import dataclass, replace

PRELUDE = """\
import asyncio, random, time
log, naps, shared = [], [], []
async def call(tool, prompt, catch=True, needed=True, **options):
    entry = {"prompt": prompt, "needed": needed, "answer": None, **options}
    log.append(entry)
    try:
        entry["answer"] = await tool(prompt, **options)
    except (AgentRejected, AgentFailed) as error:
        if not catch:
            raise
        entry["answer"] = str(error)
    shared.append(entry["answer"])
    return entry["answer"]
async def nap(seconds):
    began = clocks()
    await asyncio.sleep(seconds)
    naps.append([seconds, *since(began)])
def clocks():
    return time.time(), time.monotonic()
def since(began):
    return [now - then for now, then in zip(clocks(), began)]
start, blocked = clocks(), []
def brief(texts):
    return str(sum((i + 1) * ord(c) for i, c in enumerate(" ".join(texts))))
"""
ACT = """\
async def act(intent, words, k, needed=True):
    return await call(TOOL, f"{intent}|{words}", needed=needed, **({"key": k + intent} if k else {}))
"""

# In a body, `x` is the text so far, `w` the block's wording, `b` its name, `n` its size and `k` how its keys
# begin, if it uses any.
READING = {
    "fan-out": """
        return brief(await asyncio.gather(*[call(ask, f"{w} {i} {x}") for i in range(n)]))""",
    "uncaught": """
        return brief(await asyncio.gather(*[call(ask, f"{w} {i} {x}", catch=False) for i in range(n)]))""",
    "batches": """
        entries = [{"prompt": f"{w} {i} {x}", "needed": True, "answer": None} for i in range(n + 2)]
        log.extend(entries)
        answers = await asyncio.gather(*[ask(entry["prompt"]) for entry in entries])
        for entry, answer in zip(entries, answers):
            entry["answer"] = answer
        shared.extend(answers)
        return brief(answers)""",
    "chains": """
        async def chain(i):
            return await call(search, w + await call(ask, f"{w} {i} {x}"))
        return brief(await asyncio.gather(*[chain(i) for i in range(n)]))""",
    "pool": """
        todo, done = list(range(n + 2)), []
        async def worker():
            while todo:
                done.append(await call(ask, f"{w} {todo.pop()} after {brief(done)} {x}"))
        await asyncio.gather(worker(), worker(), worker())
        return brief(done)""",
    "identical": """
        async def again(i):
            return await call(search, f"{w} {i} " + await call(ask, "the same"))
        return brief(await asyncio.gather(*[again(i) for i in range(n)]))""",
    "keys": """
        answers = await asyncio.gather(*[call(ask, f"{w} {i} {x}", key=f"{b}/{i % 2}") for i in range(n)])
        return brief([*answers, await call(ask, w, key=f"{b}/0"), str(time.time())])""",
    "sleeps": """
        async def later(i):
            await nap(0.3 * (n - i))
            return await call(ask, f"{w} {time.time()} {random.random()} {brief(shared)}")
        return brief(await asyncio.gather(*[later(i) for i in range(n)]))""",
    "long sleep": """
        await nap(5 * n)
        return await call(search, f"{w} {time.monotonic() - start[1]} {x}")""",
    "blocking sleep": """
        time.sleep(0.2 * n)
        blocked.append(n)
        return await call(search, f"{w} {time.time()} {x}")""",
    "race": """
        racers = [asyncio.create_task(call(ask, f"{w} {i} {x}", needed=False)) for i in range(n)]
        done, pending = await asyncio.wait(racers, timeout=0.5)
        return await call(search, f"{w} {len(done)} {brief(shared)}")""",
    "timeouts": """
        gate = asyncio.Semaphore(2)
        async def limited(i):
            try:
                async with gate, asyncio.timeout(0.9):
                    first = await call(ask, f"{w} {i} {x}", needed=False)
                    if i % 2:
                        await asyncio.sleep(0.3)
                    return await call(search, w + first, needed=False)
            except TimeoutError:
                return await call(ask, f"{w} {i} late {brief(shared)}")
        return brief(await asyncio.gather(*[limited(i) for i in range(n + 1)]))""",
    "hedge": """
        racers = [asyncio.create_task(call(ask, f"{w} {i} {x}", needed=False)) for i in range(n + 1)]
        first = await next(asyncio.as_completed(racers))
        for racer in racers:
            racer.cancel()
        await asyncio.gather(*racers, return_exceptions=True)
        return await call(search, f"{w} {first} {brief(shared)}")""",
    "queue": """
        todo, done, ready = asyncio.Queue(1), [], asyncio.Event()
        async def worker():
            await ready.wait()
            while True:
                done.append(await call(ask, f"{w} {await todo.get()} after {brief(done)} {x}", catch=n > 1))
                todo.task_done()
        async with asyncio.TaskGroup() as group:
            workers = [group.create_task(worker()) for _ in range(2)]
            ready.set()
            for i in range(n + 2):
                await todo.put(i)
            await todo.join()
            for each in workers:
                each.cancel()
        return brief(done)""",
    "polling": """
        task = asyncio.create_task(call(ask, f"{w} {x}"))
        polls = 0
        while not task.done():
            await nap(0.7)
            polls += 1
        return await call(search, f"{w} {polls} " + await task)""",
    "conversation": """
        first = await call(chat, f"{w} {x}", conversation=b)
        return brief(await asyncio.gather(*[call(chat, f"{w} {i} {first}", conversation=b) for i in range(n)]))""",
    "long conversation": """
        return await call(chat, f"{w} {x}", conversation="long")""",
    "unheard turn": """
        asyncio.create_task(call(chat, f"{w} {x}", needed=False, conversation=b))
        return await call(ask, f"{w} {x}")""",
}
ACTING = {
    "tickets": """
        async def review(i):
            return await act(f"{b}/{i}", w + await call(ask, f"{w} {i} {x}"), k)
        return brief(await asyncio.gather(*[review(i) for i in range(n)]))""",
    "ticket pool": """
        todo = list(range(n))
        async def worker():
            while todo:
                item = todo.pop()
                await call(search, f"{w} {item}")
                await act(f"{b}/{item}", f"{w} {brief(shared)}", k)
        await asyncio.gather(worker(), worker())
        return brief(shared)""",
    "twin tickets": """
        return brief(await asyncio.gather(act(f"{b}/twin", w, k), act(f"{b}/twin", w, k)))""",
    "dated ticket": """
        await nap(0.4 * n)
        return await act(f"{b}/0", f"{w} {time.time()} {x}", k)""",
    "plain ticket": """
        return await act(f"{b}/0", "always these words", k)""",
    "timed ticket": """
        blocked_before = len(blocked)
        async def first():  # Another branch's time.sleep can use the timeout up before this begins.
            return await act(f"{b}/0", f"{w} {x}", k, needed=len(blocked) == blocked_before)
        try:
            return await asyncio.wait_for(first(), 0.1)
        except TimeoutError:
            return await act(f"{b}/0", f"{w} once more", k)""",
    "recalled ticket": """
        first = asyncio.create_task(act(f"{b}/0", f"{w} {x}", k, needed=False))
        await call(ask, f"{w} {x}")
        first.cancel()
        try:
            return await first
        except asyncio.CancelledError:
            return await act(f"{b}/0", f"{w} once more", k)""",
    "watched ticket": """
        task = asyncio.create_task(act(f"{b}/0", f"{w} {x}", k))
        while not task.done():
            await nap(0.7)
        return await task""",
}


@dataclass(frozen=True)
class Block:
    name: str
    kind: str
    size: int
    keys: str
    wording: int = 0

    @property
    def converses(self):
        return "conversation=" in self.source

    @property
    def source(self):
        values = f"b={self.name!r}, w='{self.name}v{self.wording}', n={self.size}, k={self.keys!r}"
        return f"async def {self.name}(x, {values}):{(READING | ACTING)[self.kind]}\n"


@dataclass(frozen=True)
class Program:
    stages: tuple[tuple[Block, ...], ...]
    kinds: tuple[str, ...]
    #: The name of the at-most-once tool.
    tool: str = "ticket"

    @classmethod
    def generate(cls, rng, *, acts):
        kinds = rng.sample(list(READING), rng.randint(1, 4)) + rng.sample(list(ACTING), rng.randint(1, 2) * acts)
        stages = [[_block(rng, kinds) for _ in range(rng.choice([1, 1, 2]))] for _ in range(rng.randint(1, 3))]
        # These have the most rules, and chance alone would give them too little of the time.
        for wanted in filter(None, [acts and kinds[-1], rng.random() < 0.2 and "conversation"]):
            rng.choice(stages).append(_block(rng, [wanted]))
        return cls(tuple(map(tuple, stages)), tuple(kinds))

    @property
    def blocks(self):
        return [block for stage in self.stages for block in stage]

    @property
    def source(self):
        return self.source_of(self.stages, "")

    def source_of(self, stages, x):
        lines = [PRELUDE, ACT.replace("TOOL", self.tool) * any(kind in ACTING for kind in self.kinds)]
        lines += [*(block.source for stage in stages for block in stage), f"x = {x!r}\n"]
        for stage in stages:
            lines.append(f"x = brief(await asyncio.gather({', '.join(f'{block.name}(x)' for block in stage)}))\n")
        return "".join(lines) + "{'calls': log, 'naps': [*naps, [0, *since(start)]], 'x': x}"

    def with_keys(self, name, keys):
        stages = (tuple(replace(b, keys=keys) if b.name == name else b for b in stage) for stage in self.stages)
        return replace(self, stages=tuple(stages))

    def respelled(self, rng):
        """Add, drop or change a key. With other words too, that would be another action, so the words are fixed."""
        if not (plain := [block for block in self.blocks if block.kind == "plain ticket"]):
            return None
        block = rng.choice(plain)
        return self.with_keys(block.name, rng.choice([keys for keys in ("", "a:", "b:") if keys != block.keys]))

    def renamed(self, rng):
        return replace(self, tool=rng.choice([name for name in ("ticket", "desk", "pay") if name != self.tool]))

    def edited(self, rng):
        """Reword, add, replace, remove or move one block."""
        stages = [list(stage) for stage in self.stages]
        (block,) = rng.choices(self.blocks, [4 if block.kind in ACTING else 1 for block in self.blocks])
        stage = next(stage for stage in stages if block in stage)
        del stage[place := stage.index(block)]
        match rng.choice(["reword", "reword", "add", "replace", "replace", "remove", "move"]):
            case "reword":
                stage.insert(place, replace(block, wording=block.wording + 1))
            case "add":
                stage[place:place] = [_block(rng, self.kinds), block]
            case "replace":
                stage.insert(place, _block(rng, [block.kind]))
            case "move":
                rng.choice(stages).insert(0, block)
        return replace(self, stages=tuple(tuple(stage) for stage in stages if stage) or self.stages)

    def __str__(self):
        return f"({self.tool}) " + " -> ".join(
            " + ".join(f"{b.name}v{b.wording} {b.kind} x{b.size} {b.keys}".rstrip() for b in stage)
            for stage in self.stages
        )


def _block(rng, kinds):
    kind = rng.choice(kinds)
    return Block(
        f"b{rng.getrandbits(24):06x}", kind, rng.randint(1, 4), "a:" * (kind in ACTING and rng.random() < 0.45)
    )
