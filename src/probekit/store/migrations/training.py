"""Earlier forms of `recipe.json`."""

from collections.abc import Mapping
from typing import Any


def upgraded(recipe: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 recorded the options, and none of the other inputs. Those are taken to be this call's."""
    return {**inputs, **recipe}
