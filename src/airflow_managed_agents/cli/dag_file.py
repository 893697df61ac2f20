"""Imports a Dag file, as Airflow's Dag processor would."""

import importlib
import importlib.util
import sys
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path

from airflow.sdk import DAG
from airflow.sdk.definitions._internal.contextmanager import DagContext


@dataclass(frozen=True)
class DagFile:
    """
    :param path: For a zipped Dag, the archive's path and then the module's file name.
    :param root: The folder that the file's own imports start from.
    """

    path: Path
    root: Path
    zipped: bool = False

    def lines(self) -> list[str]:
        if self.zipped:
            with zipfile.ZipFile(self.path.parent) as archive:
                data = archive.read(self.path.name)
        else:
            data = self.path.read_bytes()
        return data.decode("utf-8", "replace").split("\n")

    def load(self) -> list[DAG]:
        """Whatever the file raises is raised. A zipped one needs a process of its own, since it keeps its name."""
        name = self.path.stem if self.zipped else f"managed_agents_check_{len(sys.modules)}"
        path, root = self.path.resolve(), str(self.root.resolve())
        sys.path.append(root)
        DagContext.autoregistered_dags.clear()
        DagContext.current_autoregister_module_name = name
        try:
            if self.zipped:
                sys.path.insert(0, str(path.parent))
                sys.modules.pop(name, None)
                module = importlib.import_module(name)
            else:
                spec = importlib.util.spec_from_loader(name, loader := SourceFileLoader(name, str(path)))
                assert spec is not None
                sys.modules[name] = module = importlib.util.module_from_spec(spec)
                loader.exec_module(module)
        finally:
            DagContext.current_autoregister_module_name = None
            with suppress(ValueError):
                sys.path.remove(root)
        dags = {dag for dag, _ in DagContext.autoregistered_dags}
        dags.update(value for value in vars(module).values() if isinstance(value, DAG))
        return sorted(dags, key=lambda dag: dag.dag_id)
