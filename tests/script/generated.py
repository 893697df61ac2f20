"""Seeded generators of scripts, each aimed at one kind of thing that is rewritten or stood in for."""

import re
import warnings


def regexes(rng):
    def pattern(depth=0):
        atoms = ["a", "b", " ", ".", r"\d", r"\w", r"\s", r"\n", "[ab]", "[^a]", "[$ #]", r"\$", "é"]
        parts = []
        for _ in range(rng.randint(1, 3)):
            if (roll := rng.random()) < 0.25:
                parts.append(rng.choice(["^", "$", "$", r"\A", r"\Z", r"\b", "(?=a)", "(?<!b)"]))
                continue
            if (
                roll < 0.5 and depth < 2
            ):  # Its first item takes text: repeating what may be empty is a listed difference.
                opening = rng.choice(["(", "(", "(?:", f"(?P<g{rng.randrange(10**6)}>", "(?i:", "(?m:"])
                atom = f"{opening}[ab1]{pattern(depth + 1)}{rng.choice(['', '', '|1'])})"
            else:
                atom = rng.choice(atoms)
            parts.append(atom + rng.choice(["", "", "", "*", "+", "?", "{1,2}", "{,2}"]))
        return "".join(parts)

    cases = []
    while len(cases) < 25:
        source, flags = pattern(), rng.choice([0, 0, re.M, re.I | re.S, re.X, re.A])
        if flags == re.X and re.search(" [*+?{]", source):  # It would repeat the item before, which may be an anchor.
            continue
        with warnings.catch_warnings(action="error"):
            try:
                groups = re.compile(source, flags).groups
            except (re.error, Warning):
                continue
        text = "".join(rng.choices("aab1 \n$Aé", k=rng.randint(0, 8))) + rng.choice(["", "\n"])
        pieces = ["x", r"\n", r"\\", "$1", r"\g<0>", r"\-", r"\0", *([r"\1st", r"\g<1>0"] if groups else [])]
        cases.append((source, int(flags), text, "".join(rng.choices(pieces, k=2)), rng.choice([0, 0, 1])))
    return f"""
import re
def seen(m):
    return m and [m.span(), m[0], m.groups("-"), m.groupdict(), m.lastindex]
[
    [
        p, text, seen(re.match(p, text, f)), seen(re.search(p, text, f)), seen(re.fullmatch(p, text, f)),
        re.findall(p, text, f), re.split(p, text, maxsplit=n, flags=f), re.subn(p, r, text, count=n, flags=f),
        re.sub(p, "-", text, flags=f), re.sub(p, lambda m: m[0].upper(), text, flags=f),
    ]
    for p, f, text, r, n in {cases!r}
]"""


def wrapping(rng):
    words = [
        "a",
        "the",
        "well-known",
        "x-ray",
        "so--then",
        "unbelievably",
        "1-2",
        "end.",
        " ",
        "\t",
        "\n",
        "\n  ",
        "--",
    ]
    cases = [(" ".join(rng.choices(words, k=rng.randint(0, 9))), rng.randint(8, 20)) for _ in range(25)]
    options = {"initial_indent": "* ", "subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
    chosen = dict(rng.sample([*options.items(), ("max_lines", 2)], 2))
    return f"""
import textwrap as t
[
    [s, w, t.wrap(s, w), t.fill(s, w, **{chosen!r}), t.shorten(s, w, placeholder="..."), t.dedent(s), t.indent(s, "> ")]
    for s, w in {cases!r}
]"""


def _indented(lines):
    return [f"    {line}" for line in lines]


def generators(rng):
    def block(depth, in_loop):
        lines = []
        for _ in range(rng.randint(1, 3)):
            kind = rng.choice(["yield", "yield", "log", "from", "exit", *["if", "for", "while", "try"] * (depth < 3)])
            n = rng.randrange(10**4)
            if kind in ("if", "for", "while"):
                heads = {
                    "if": [f"if step() % {rng.randint(2, 3)}:"],
                    "for": [f"for i{n} in range({rng.randint(0, 3)}):"],
                    "while": [f"w{n} = 0", f"while (w{n} := w{n} + 1) < 3:"],
                }
                lines += heads[kind] + _indented(block(depth + 1, in_loop or kind != "if"))
                lines += ["else:", *_indented(block(depth + 1, in_loop))] if rng.random() < 0.4 else []
            elif kind in ("exit", "try"):
                leave = f"if step() % 3 == 0: {rng.choice(['return', *['break', 'continue'] * 2 * in_loop])}"
                lines += [leave] if kind == "exit" else ["try:", f"    {leave}", "finally:", f"    log.append({n})"]
            else:
                simple = {"yield": "yield total", "log": "total += step()", "from": "yield from (x * 2 for x in 'ab')"}
                lines.append(simple[kind])
        return lines

    uses = [
        "list(g(1))",
        "next(g(2), None)",
        "any(v == 'aa' for v in g(3))",
        "list(itertools.islice((str(a) + b for a in g(4) if a != 4 for b in 'xy' if step()), 3))",
        "next(((n, v) for n, v in enumerate(g(5), 1) for _ in 'ab' if n > 1), 'none')",
        "[all((last := v) != 'bb' for v, _ in zip(g(6), range(4))), last]",
    ]
    head = [
        "import itertools",
        "log, last = [], None",
        "def step():",
        "    log.append(len(log))",
        "    return len(log)",
    ]
    return "\n".join([*head, "def g(total):", *_indented([*block(0, False), "yield -1"]), f"[{', '.join(uses)}, log]"])


def exceptions(rng):
    made = [
        "Mine('a', 2)",
        "Yours(code=3)",
        "ValueError('v')",
        "ValueError(1, 2)",
        "KeyError(7)",
        "Mine",
        "OSError('o')",
    ]
    kinds = ["Mine", "Yours", "ValueError", "LookupError", "Exception", "(KeyError, Yours)", "AgentRejected", "BOTH"]

    def block(depth):
        if depth > 2 or rng.random() < 0.3:
            return [rng.choice([f"raise {rng.choice(made)}", "await ask('REJECT')", "log.append('fine')"])]
        if rng.random() < 0.25:
            return [f"{rng.choice(['with', 'async with'])} Guard({rng.choice(kinds)}):", *_indented(block(depth + 1))]
        lines = ["try:", *_indented(block(depth + 1))]
        for kind in rng.sample(kinds, rng.randint(1, 2)):
            then = rng.choice(["pass", "pass", "raise", "raise e", f"raise {rng.choice(made)} from e"])
            lines += [f"except {kind} as e:", f"    log.append([{kind!r}, told(e)])", f"    {then}"]
        return lines + rng.choice([[], ["else:", "    log.append('else')"], ["finally:", "    log.append('finally')"]])

    return f"""
import asyncio
class Mine(ValueError): pass
class Yours(Mine):
    def __init__(self, code):
        super().__init__(f"code {{code}}")
        self.code = code
class Guard:
    def __init__(self, kind): self.kind = kind
    def __enter__(self): log.append("in")
    def __exit__(self, kind, error, _):
        log.append([kind and kind.__name__, isinstance(error, self.kind)])
        return isinstance(error, self.kind)
    async def __aenter__(self): self.__enter__()
    async def __aexit__(self, *details): return self.__exit__(*details)
def told(e):
    return [e.__class__.__name__, str(e), repr([e]), e.args, getattr(e, "code", 0), isinstance(e, ValueError)]
BOTH, log = (Mine, AgentRejected), []
async def main():
{chr(10).join(_indented(block(0) + block(0)))}
[error] = await asyncio.gather(main(), return_exceptions=True)
[log, error and told(error)]"""


def tasks(rng):
    """No two things happen at one moment: each wait has a length of its own, and no two sums of them are equal."""
    lengths = [round(1 + rng.random() * 3, 7) for _ in range(200)]
    functions = []

    def work(depth):
        lines = [line for _ in range(rng.randint(1, 2)) for line in step(depth)]
        functions.append([f"async def f{len(functions)}():", *_indented(lines), f"    return {len(functions)}"])
        return f"f{len(functions) - 1}()"

    def step(depth):
        pause, name = f"await asyncio.sleep({lengths.pop()})", f"n{len(lengths)}"
        if depth > 2 or rng.random() < 0.15 * depth:
            leaf = rng.choice(
                [pause, pause, f"await ask('{name}')", "await ask('CRASH')", f"raise ValueError('{name}')"]
            )
            return [pause, leaf, f"log.append('{name}')"]
        a, b, limit = (lambda: work(depth + 1)), (lambda: work(depth + 1)), lengths.pop() * 2
        spawn = "{} = [asyncio.create_task({}), asyncio.create_task({})]".format
        drain = f"await asyncio.gather(*{name}, return_exceptions=True)"
        lines = rng.choice(
            [
                lambda: [f"note(await asyncio.wait_for({a()}, {limit}))"],
                lambda: [f"async with asyncio.timeout({limit}):", f"    note(await {a()})"],
                lambda: [f"note(await asyncio.gather({a()}, {b()}, return_exceptions=True))"],
                lambda: [pause, "async with gate:", f"    await asyncio.sleep({limit})", f"    note('{name}')"],
                lambda: [
                    "async with asyncio.TaskGroup() as group:",
                    f"    group.create_task({a()}), group.create_task({b()})",
                    f"    {pause}",
                ],
                lambda: [spawn(name, a(), b()), pause, f"note({name}[0].cancel())", f"note({drain})"],
                lambda: [
                    spawn(name, a(), b()),
                    f"done, _ = await asyncio.wait({name}, timeout={limit}, return_when=asyncio.FIRST_COMPLETED)",
                    f"note([each in done for each in {name}])",
                    f"note({drain})",
                ],
                lambda: [f"for each in asyncio.as_completed([{a()}, {b()}]):", "    note(await each)"],
                lambda: [pause, f"queue.put_nowait('{name}')", f"note(await asyncio.wait_for(queue.get(), {limit}))"],
            ]
        )()
        return ["try:", *_indented(lines), "except Exception as e:", f"    note(['{name}', type(e).__name__])"]

    last = work(0)
    head = ["import asyncio", "log, gate, queue = [], asyncio.Semaphore(1), asyncio.Queue()"]
    head += ["def note(value): log.append(repr(value))"]
    return "\n".join(
        [*head, *(line for each in functions for line in each), f"await {last}", "await asyncio.sleep(99)", "log"]
    )


GENERATORS = [regexes, wrapping, generators, exceptions, tasks]
