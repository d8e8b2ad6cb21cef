"""How a use of a probe differs from its training: in the model, the dtype or the prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.prompts import DEFAULT_TEMPLATE
from probekit.models.extraction.prompts import PROMPT_SETTINGS, RENDERED, VARIED, Settings, describes_prompt
from probekit.store.settings import changed_settings, differences

TRANSCRIPTS = "transcripts"  # in the recipe of a probe that was trained on some
_NAMES = {
    "system": "system message",
    "prompt_template": "prompt template",
    "thinking": "thinking mode",
    "thinking_text": "text of the thinking mode",
    "prefill": "prefill",
    "chat_template": "chat template",
    RENDERED: "text around the question",
}
_LONGEST_SHOWN = 120
Render = Callable[[Settings], str | None]  # the prompt that some settings give, if that can be told


class Conditions(NamedTuple):
    """What values were made under: a store's or a probe's `recipe` and `sampling`, or as much of them as is known."""

    recipe: Mapping[str, Any]
    sampling: Sequence[Settings] = ()


class Difference(NamedTuple):
    kind: str  # model, dtype, prompt or sampling
    text: str


def differences_from_training(trained: Conditions, used: Conditions, render: Render | None = None) -> list[Difference]:
    """What either side does not record is no difference. Any one of the training prompts is the probe's own.

    With `render`, other settings that give the very same prompt are no difference either.
    """
    old, new = trained.recipe, used.recipe
    changed = changed_settings(old, new, [name for name in new if name in old])
    found = []
    how = {"tokenizer": "its tokenizer differs", "layers": "its number of layers differs"}
    if "config" in changed:
        how["config"] = f"its config differs: {differences(old, new, ['config']).removeprefix('in config, ')}"
    how["weights"] = "its weights differ"
    causes = [text for name, text in how.items() if name in changed]
    if causes:
        names = f"{new.get('model')}, where training had {old.get('model')}"
        found.append(Difference("model", f"another model ({names}): {'; '.join(causes)}"))
    if "dtype" in changed:
        found.append(Difference("dtype", f"another dtype ({new['dtype']}, where training had {old['dtype']})"))
    known = list(filter(describes_prompt, trained.sampling))
    if any("prompt_template" in each for each in known):  # or else one whose template is unknown would match any
        known = [each for each in known if "prompt_template" in each or "system" not in each]
    if known:
        for settings in filter(describes_prompt, used.sampling):
            nearest = min((_prompt_changes(each, settings, render) for each in known), key=len)
            if nearest:
                return [*found, Difference("prompt", f"another prompt ({'; '.join(nearest)})")]
    return found


def require_transfer(found: Sequence[Difference], user: object, transfer: bool, remedy: str = "") -> list[str]:
    """Refuse any difference without `transfer`. With it, each is given back as a sentence."""
    if found and not transfer:
        raise ProbekitError(
            f"{user} has {' and '.join(each.text for each in found)}, so the probe's scores would not mean what they "
            f"did in training. {remedy or 'Use it as it was trained, or train a probe for this'}; or pass --transfer "
            "if that is the experiment."
        )
    return [f"The probe is used with {each.text}." for each in found]


def require_same_columns(recipe: Mapping[str, Any], owner: object, other: Mapping[str, Any], store: object) -> None:
    """Refuse a store whose columns are defined in another way. No transfer can make sense of those."""
    for key in ("first_tokens", "top_k", "attention_stride", "ig", *(k for k in recipe if k.startswith("signal "))):
        if key in recipe and key in other and differences(recipe, other, [key]):
            raise ProbekitError(
                f"{store} was extracted with {key} {other[key]}, and {owner} with {recipe[key]}. "
                "Extract them with the same settings."
            )


def _prompt_changes(trained: Settings, used: Settings, render: Render | None) -> list[str]:
    if _prompt_kind(trained) != _prompt_kind(used):
        return [f"{_prompt_kind(used)}, where training had {_prompt_kind(trained)}"]
    old, new = _comparable(trained), _comparable(used)
    names = [name for name in _NAMES if name in old and name in new and old[name] not in (new[name], VARIED)]
    prompt = render(trained) if render and names and "chat_template" not in names else None
    if render and prompt is not None and prompt == render(used):
        return []
    return [f"the {_NAMES[name]} is {_shown(new[name])}, where training had {_shown(old[name])}" for name in names]


def _prompt_kind(settings: Settings) -> str:
    if PLAIN_TEXT in settings:
        return "plain texts"
    return "prompts that are not in the model's chat template" if RENDERED in settings else "chats"


def _comparable(settings: Settings) -> dict[str, Any]:
    """A missing template or chat template is unknown. Any other missing setting was not used."""
    if PLAIN_TEXT in settings or RENDERED in settings:
        return dict(settings)
    filled = dict.fromkeys(name for name in PROMPT_SETTINGS if name != "prompt_template") | dict(settings)
    if "prompt_template" in filled:
        filled["prompt_template"] = filled["prompt_template"] or DEFAULT_TEMPLATE
    return filled | {"prefill": filled["prefill"] or None}


def _shown(value: object) -> str:
    if value is None or value == VARIED:
        return "not set" if value is None else "one of many"
    text = str(value)
    half = _LONGEST_SHOWN // 2
    return repr(text if len(text) <= _LONGEST_SHOWN else f"{text[:half]} [...] {text[-half:]}")
