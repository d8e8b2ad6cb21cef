"""What each command prints when it ends."""

from typing import Any

from probekit.core.console import printable
from probekit.reporting.summary import Results
from probekit.store.health import StoreHealth
from probekit.store.summary import StoreInfo, store_facts


def summarise(command: str, result: Any) -> str:
    if command == "extract":
        lines = [str(result.path), *_store_lines(result.describe())]
    elif command == "info":
        lines = _store_lines(result)
    elif command == "verify":
        lines = _health_lines(result)
    elif isinstance(result, Results):
        lines = [result.summary()]
    else:
        lines = [str(result)]
    return printable("\n".join(lines))


def _store_lines(store: StoreInfo) -> list[str]:
    return [f"{name:<10} {text}" for name, text in store_facts(store)]


def _health_lines(health: StoreHealth) -> list[str]:
    lines = []
    for damage in health["damage"]:
        ids = damage["traces"]
        lines.append(
            f"{damage['path']} {damage['problem']}" + (f" ({len(ids)} traces, such as {ids[0]})" if ids else "")
        )
    if health["ok"]:
        lines.append(f"{health['store']} is sound: {health['traces']:,} traces in {health['parts']:,} part(s).")
        if health["pending_traces"]:
            lines.append(f"{health['pending_traces']:,} more traces are not extracted yet.")
    else:
        lines.append(f"{health['store']} is damaged. Run `probekit extract` again to mend it.")
    if unfinished := health["unfinished_parts"]:
        lines.append(f"Unfinished, and safe to delete if no job is running: {' '.join(unfinished)}")
    return lines
