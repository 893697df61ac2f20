"""Which tool of today was which tool of an earlier try, so that a keyed call's record survives a rename."""

from collections.abc import Mapping

from airflow_managed_agents.replay.events import ToolInfo


class Renames:
    """A tool that has gone is taken to be renamed when exactly one new tool has its agent, and it alone had that."""

    def __init__(self) -> None:
        #: Each name's platform and agent, as last seen.
        self._agents: dict[str, tuple[str, str]] = {}
        self._tries: list[frozenset[str]] = [frozenset()]
        self._heirs: dict[str, str] = {}

    def begin_try(self, tools: Mapping[str, ToolInfo]) -> None:
        new = [name for name in tools if name not in self._tries[-1]]
        for name, info in tools.items():
            self._agents[name] = info["platform"], info["agent"]
            self._heirs.pop(name, None)
        gone = [name for name in self._agents if name not in tools and name not in self._heirs]
        for name in new:
            rivals, orphans = ([n for n in names if self._agents[n] == self._agents[name]] for names in (new, gone))
            if len(rivals) == len(orphans) == 1 and not any({name, *orphans} <= names for names in self._tries):
                self._heirs[orphans[0]] = name
        if tools.keys() != self._tries[-1]:
            self._tries.append(frozenset(tools))

    def current(self, name: str) -> str:
        while name in self._heirs:
            name = self._heirs[name]
        return name

    def former(self, name: str) -> list[str]:
        return [old for old in self._heirs if self.current(old) == name]
