"""
Runs inside the sandbox before every script. Its names start with ``_wf_``, which no tool or input may.

The host defines ``_wf_ask_batch`` and ``_wf_ask``, which hand calls to it, and these: ``_wf_open``, how many
coroutines each line has made and not yet started; ``_wf_names``, the true names of our two exceptions; and
``_wf_fewest`` and ``_wf_most``, the bounds on a fan-out's batches.
"""

import json as _wf_json

_wf_here, _wf_results, _wf_tasks = [0], [None], []
# A script may reuse the names of these built-ins.
_wf_type, _wf_range, _wf_len, _wf_min = type, range, len, min


async def _wf_tool(name, args, kwargs):
    _wf_open[0] -= 1
    return await _wf_ask(name, _wf_here[0], args, kwargs)


_wf_coroutine = type(_wf_tool(0, 0, 0))


def _wf_track(line, start, value):
    if _wf_type(value) is not _wf_coroutine:
        return value
    _wf_open[line] += 1
    return start(value)


def _wf_task(line, task):
    _wf_tasks.append((line, task))
    return task


def _wf_crashes():
    ended = [(line, task.exception()) for line, task in _wf_tasks if task.done()]
    return [(line, _wf_type(error).__name__) for line, error in ended if error is not None]


def _wf_result(value):
    _wf_results[0] = value
    return value


def _wf_check_result():
    _wf_json.dumps(_wf_results)


def _wf_name(name):
    return _wf_names.get(name, name)


def _wf_fan_out(name, line, keywords, rows):
    size = _wf_min(_wf_len(rows) // _wf_fewest, _wf_most) or 1
    starts = _wf_range(0, _wf_len(rows), size)
    return [_wf_ask_batch(name, line, keywords, rows[start : start + size]) for start in starts]


async def _wf_joined(gathered):
    batches = await gathered
    return [answer for batch in batches for answer in batch]
