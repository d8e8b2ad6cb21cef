"""A probe as a scorer of inspect's."""

from typing import Any

from probekit.core.errors import missing_extra
from probekit.inference.monitoring.scorer import Scorer


def inspect_scorer(probe: Any, model: Any = None, *, class_name: str | None = None, **options: Any) -> Any:
    """For a `Task`'s `scorer`: each sample's score, with their mean. The arguments are those of `Scorer`.

    A probe of transcripts, steps or tokens reads all that the model generated, and any other its last reply. With a
    probe of correctness, a sample that was cut off gets 0. Any other that has no score is left unscored. With a probe
    of classes, the value is the probability of `class_name`.
    """
    try:
        from anyio import to_thread
        from inspect_ai import scorer as scorers
        from inspect_ai.log import transcript
    except ImportError:
        raise missing_extra("inspect_scorer", "inspect") from None
    scorer = Scorer(probe, model, **{"skip_long": True} | options)
    number = scorer.number_of(class_name)

    async def score(state: Any, target: Any) -> Any:
        start = next((i for i, each in enumerate(state.messages) if each.source == "generate"), len(state.messages))
        turns, call = (
            list(map(_turn, state.messages)),
            next((e for e in transcript().events if e.event == "model"), None),
        )
        if not turns[start:]:
            return scorers.Score.unscored(explanation="The model generated nothing.")
        row = {"prompt": turns[:start], "response": turns[start:]}
        row["tools"] = [_definition(each) for each in (call.tools if call else ())]
        if state.output.choices and state.output.stop_reason != "tool_calls":  # an agent may well end with a call
            row["finish_reason"] = state.output.stop_reason
        (found,) = await to_thread.run_sync(scorer.details, [row])
        if (value := number(found)) is None:
            return scorers.Score.unscored(explanation="The probe gives it no score.", metadata=found)
        return scorers.Score(value=value, explanation=f"This is {scorer.probe.meaning}.", metadata=found)

    return scorers.scorer([scorers.mean(), scorers.stderr()], name="probe")(lambda: score)()


def _turn(message: Any) -> dict[str, Any]:
    """A tool that failed shows the model its error."""
    turn = message.model_dump(mode="json", exclude_none=True)
    return turn | ({"content": f"Error: {turn['error']['message']}"} if "error" in turn else {})


def _definition(tool: Any) -> dict[str, Any]:
    return tool.model_dump(mode="json", include={"name", "description", "parameters"}, exclude_none=True)
