"""Prints the reference from the docstrings and the flags: make reference"""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import sparktrain as st
from sparktrain.cli.arguments import parsers

MODULES = ["", ".torch", ".paramserver", ".ml", ".mlflow", ".testing"]


def call(name: str, thing: Any) -> str:
    """The signature without its types."""
    try:
        signature = inspect.signature(thing)
    except ValueError:
        return name
    kept = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return name + str(inspect.Signature(kept)).replace("<factory>", "...")


def prose(doc: str | None) -> str:
    """A docstring's sections of arguments become lists."""
    text = re.sub(r"^(\w+):$", r"\1:\n", inspect.cleandoc(doc or ""), flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {4,}", "  ", text, flags=re.M).replace("``", "`")


def members(kind: type) -> Iterator[str]:
    seen = set()
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("sparktrain")):
        for name, member in vars(owner).items():
            is_property = isinstance(member, property)
            is_accessor = re.match("[gs]et[A-Z]", name)
            if name[0] == "_" or name in seen or is_accessor or not (is_property or inspect.isroutine(member)):
                continue
            seen.add(name)
            if member.__doc__:
                title = name if is_property else call(name, getattr(kind, name))
                yield f"#### `{title}`\n\n{prose(member.__doc__)}"


def sections() -> Iterator[str]:
    yield "# Reference\n\n`make reference` builds this page from the docstrings and the flags."
    for module in (importlib.import_module(f"sparktrain{each}") for each in MODULES):
        yield f"## `{module.__name__}`\n\n{prose(module.__doc__)}"
        for name in module.__all__:
            thing = getattr(module, name)
            doc = "" if (thing.__doc__ or "").startswith(f"{name}(") else thing.__doc__
            yield f"### `{name}`" + ("" if thing is st.FittedModel else f"\n\n`{call(name, thing)}`")
            yield from filter(None, [prose(doc), *(members(thing) if inspect.isclass(thing) else ())])
        if module.__name__ == "sparktrain.ml":
            params = (f"| `{each.name}` | {each.doc} |" for each in module.SparkTrainClassifier().params)
            yield "### Params\n\n| Param | Meaning |\n|---|---|\n" + "\n".join(
                each for each in params if len(each) < 130
            )
    shown = set()
    for name, command in parsers()[1].items():
        rows = []
        for action in command._actions[1:]:
            value = "\\|".join(action.choices) if action.choices else action.metavar or ""
            row = f"| `{' '.join([*action.option_strings, value]).strip()}` | {action.help} |"
            rows += [] if row in shown and action.option_strings else [row]
            shown.add(row)
        note = "" if name == "train" else " It also takes the flags of `train` for reading data and running."
        yield f"## `sparktrain {name}`\n\n{command.description}{note}\n\n| Flag | Meaning |\n|---|---|\n" + "\n".join(
            rows
        )


if __name__ == "__main__":
    print("\n\n".join(sections()))
