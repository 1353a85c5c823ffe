"""Tool schemas and tool calls of any API, in the form of OpenAI's chat completions."""

import json
import re
from collections.abc import Sequence
from typing import Any

from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.content import to_builtin
from asyncdflash.errors import UnusableRecord

_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_NAME_IN_SCHEMA = re.compile(r"""["']name["']\s*:\s*["']([^"']+)""")


def read_tools(tools: Any) -> list[Any]:
    """Return a copy of some tool schemas, each as {"type": "function", "function": {...}}."""
    given = to_builtin(tools)
    if not given:
        return []
    # The round trip makes a deep copy, which the caller's later changes cannot reach.
    schemas = json.loads(json.dumps([to_builtin(tool) for tool in given]))
    return [tool if tool.get("function") else _wrap_as_function(tool) for tool in schemas]


def read_tool_call(call: Any, default_id: str) -> dict[str, Any]:
    """Return a tool call with its arguments as an object, as servers hand it to chat templates."""
    function = call.get("function") or call
    with malformed_as(FormatCause.MALFORMED_TOOL_CALL, "it needs a name, and arguments in JSON"):
        given = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), None)
        arguments = to_builtin(to_builtin(given))  # Some logs have encoded the JSON twice.
        name = function["name"]
    return {
        "id": call.get("id") or default_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments or {}},
    }


def describes_tools(system_prompt: str, tools: Sequence[Any]) -> bool:
    """Tell whether a system prompt already lists all these tools' schemas, as a template would."""
    if "parameters" not in system_prompt and "description" not in system_prompt:
        return False
    names = set(_NAME_IN_SCHEMA.findall(system_prompt))
    return all(tool["function"].get("name") in names for tool in tools)


def _wrap_as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """Convert a tool of Anthropic's or the Responses API, or a bare schema, to OpenAI's form."""
    if tool and "name" not in tool and "type" not in tool:
        raise UnusableRecord(FormatCause.UNNAMED_TOOL)
    function = {}
    for key, value in tool.items():
        # These keys instruct the API, and are no part of the function's schema.
        is_for_the_api = key == "cache_control" or (
            key == "type" and value in ("function", "custom")
        )
        if not is_for_the_api:
            function["parameters" if key == "input_schema" else key] = value
    return {"type": "function", "function": function}
