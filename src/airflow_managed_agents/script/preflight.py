"""Everything that is checked before the first call, so that nothing is spent on a script that cannot work."""

import ast
import re
from collections.abc import Collection

from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.options import EXCEPTION_NAMES
from airflow_managed_agents.script import per_row
from airflow_managed_agents.script.analysis import Analysis, analyse
from airflow_managed_agents.script.findings import Finding, doubt
from airflow_managed_agents.script.lacks import lacks, probes
from airflow_managed_agents.script.mistakes import field_as_attribute, missing_keys, mistakes
from airflow_managed_agents.script.rewrite import rewrite
from airflow_managed_agents.script.sandbox import Sandbox, TypeFinding
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.text import Quoting, one_line
from airflow_managed_agents.tools.catalog import Catalog

_MOST_SHOWN = 50
_CHECKER = "The type checker says: "
# The checker's complaints about things that the sandbox does run, or that other checks find more exactly.
_KNOWN_GAPS = re.compile(
    r"outside of (a|an asynchronous) function|__future__|used when not defined|Module `.*` has no member"
    r"|Cannot resolve imported module|No overload of function `(max|min|sorted)`|BaseException.* no attribute `reason`"
)
# The checker's rules that find no fault, though it reports them as errors.
_STYLE = ("redundant-", "unused-", "deprecated")
# Unions are left out of these two: the checker cannot tell which member it will be.
_DICTS_ATTRIBUTE = re.compile(r"Object of type `dict\[[^|`]*\]` has no attribute `(\w+)`")
_WRONG_PROMPT = re.compile(
    r"function `(\w+)` is incorrect: Expected `str`, "
    r"found `(int|float|bool|None|Literal\[-?\d+\]|(list|dict|set|tuple|CoroutineType)\[[^|`]*\])`"
)


async def find_problems(
    script: Script,
    catalog: Catalog,
    inputs: Collection[str],
    sandbox: Sandbox,
    stubs: str | None = None,
    row: str | None = None,
) -> list[Finding]:
    """
    Check a script without running it.

    :param stubs: The tools' declarations, if the caller has more exact ones than each tool's own.
    :param row: For a table's script, the declaration of the variable ``row``.
    """
    inputs = [*inputs, *[per_row.ROW] * bool(row)]
    known = frozenset({*catalog.names, *inputs})
    analysis = analyse(script.tree, known)
    findings = [*mistakes(analysis, catalog.tools, known), *lacks(analysis)]
    findings += per_row.mistakes(analysis) if row else ()
    findings += missing_keys(analysis, catalog.tools, in_table=bool(row))
    tests = list(probes(analysis))
    failing = await sandbox.failing(list(dict.fromkeys(probe.snippet for probe in tests)))
    findings += [probe.finding for probe in tests if probe.snippet in failing]
    if refused := await sandbox.unparsable(rewrite(script, catalog.names, inputs, findings)):
        findings.append(Finding(refused.lines[-1] if refused.lines else 1, f"{refused}. Write it in another way."))
    declarations = [
        "from typing import Any, overload",
        *(f"class {name}(Exception):\n    reason: str" for name in EXCEPTION_NAMES),
        *(f"{name}: Any" for name in sorted(known - catalog.tools.keys()) if not (row and name == per_row.ROW)),
        row or "",
        stubs or "\n".join(tool.stub for tool in catalog.tools.values()),
    ]
    flagged = {finding.line for finding in findings if finding.is_fault}
    has_enums = any(origin.startswith("enum.") for origin in analysis.origins.values())  # The checker knows of none.
    called = analysis.free_names.keys() & catalog.tools.keys()
    on_line: dict[int, list[ast.expr]] = {}
    for node in analysis.nodes:
        if isinstance(node, ast.expr):
            on_line.setdefault(node.lineno, []).append(node)
    for found in await sandbox.type_check(script.source, "\n".join(declarations)):
        if found.line not in flagged and not _KNOWN_GAPS.search(found.message) and not found.rule.startswith(_STYLE):
            findings.append(_from_checker(found, on_line.get(found.line, []), analysis, called))
    return sorted(
        dict.fromkeys(f for f in findings if f.is_fault or not (has_enums and _CHECKER in f.message)),
        key=lambda finding: finding[:2],
    )


def _from_checker(found: TypeFinding, on_its_line: list[ast.expr], script: Analysis, tools: Collection[str]) -> Finding:
    if (wrong := _WRONG_PROMPT.search(found.message)) and wrong[1] in tools:
        fix = "Await it first" if wrong[3] == "CoroutineType" else "Use json.dumps or str"
        message = f"TypeError: {wrong[1]}: the prompt must be a string, not {wrong[2]}. {fix}."
        return Finding(found.line, message, all(map(script.will_run, on_its_line[-1:])))
    if wrong := _DICTS_ATTRIBUTE.fullmatch(found.message):
        for node in on_its_line:
            if getattr(node, "attr", None) == wrong[1] and not script.is_guarded(node):
                return Finding(found.line, field_as_attribute(wrong[1]), script.will_run(node))
    return doubt(found.line, f"{_CHECKER}{one_line(found.message)}")


def refusal(script: Script, findings: list[Finding]) -> ScriptError:
    shown = [finding.message + script.quote(finding.line) for finding in findings[:_MOST_SHOWN]]
    if len(findings) > _MOST_SHOWN:
        shown.append(f"And {len(findings) - _MOST_SHOWN} more.")
    text = "\n".join([*shown, "No call was made."])
    advice = f"\n  at line {findings[0].line} of the script. `managed-agents check` prints what is wrong with it."
    return ScriptError(Quoting(text, Quoting(text), advice), findings[0].line)
