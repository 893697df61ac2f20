"""Write every recording anew."""

import asyncio
import logging
import re
import shutil
from pathlib import Path

from recorders import adk, ag_ui, agent_framework, claude, langgraph, vertex_templates

FOLDER = Path(__file__).parent.parent / "recordings"
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b")


def steady(text):
    """Number the random ids, so that a recording changes only when its framework does."""
    seen = {}
    return UUID.sub(lambda found: f"id{seen.setdefault(found[0], len(seen))}", text)


async def main():
    logging.disable(logging.CRITICAL)
    files = {}
    for module in (adk, ag_ui, agent_framework, claude, langgraph, vertex_templates):
        async for name, (suffix, body) in module.record():
            files[FOLDER / module.__name__.rpartition(".")[2] / f"{name}.{suffix}"] = steady(body)
    shutil.rmtree(FOLDER, ignore_errors=True)
    for path, body in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(body, encoding="utf-8")
    print(f"Wrote {len(files)} recordings.")


asyncio.run(main())
