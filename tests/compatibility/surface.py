"""Describes the public surface of whichever sparktrain is imported. To take the snapshot of a release:

PYTHONPATH=<a checkout of the release> python tests/compatibility/surface.py > tests/compatibility/released.jsonl
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import sparktrain as st
from sparktrain.cli.arguments import parsers

MODULES = [f"sparktrain{each}" for each in ("", ".torch", ".paramserver", ".ml", ".mlflow", ".testing")]
ESTIMATORS = ["SparkTrainClassifier", "SparkTrainRegressor"]
OF_MODELS = {"build", "needs"}  # The manual omits these, but a subclass of a model may override them.
P = inspect.Parameter


def parameters(thing):
    """The signature as Python writes it, without types and as a list: ``["a", "b=1", "*", "c=2", "**more"]``."""
    try:
        signature = inspect.signature(thing)
    except ValueError:  # An exception that has its built-in base's constructor.
        return ["*args"]
    fields = getattr(thing, "__dataclass_fields__", {})
    written, previous = [], None
    for each in signature.parameters.values():
        if each.name == "self":
            continue
        if each.kind is P.KEYWORD_ONLY and previous not in (P.KEYWORD_ONLY, P.VAR_POSITIONAL):
            written.append("*")
        if repr(each.default) == "<factory>":
            each = each.replace(default=fields[each.name].default_factory())
        written.append(("/" if each.kind is P.POSITIONAL_ONLY else "") + str(each.replace(annotation=P.empty)))
        previous = each.kind
    return written


def flags():
    """Each flag and positional argument of the command line, by its command and name."""
    top, commands = parsers()
    found = {}
    for command in (top, *commands.values()):
        for action in command._actions:
            place = [] if action.option_strings else [f"<{command._get_positional_actions().index(action) + 1}>"]
            facts = {"default": action.default, "nargs": action.nargs, "required": action.required}
            facts |= {"choices": action.choices and list(action.choices), "repeats": "Append" in type(action).__name__}
            for name in action.option_strings or place:
                found[f"{command.prog} {name}"] = {k: v for k, v in facts.items() if v is not None and v is not False}
    return found


def params(estimator):
    """An estimator's Params, with their defaults."""
    stage = getattr(importlib.import_module("sparktrain.ml"), estimator)()
    return {each.name: repr(stage.getOrDefault(each)) if stage.hasDefault(each) else None for each in stage.params}


def _members(kind, in_manual):
    """Those with a docstring, the abstract ones, and those that the manual names. A property has no parameters."""
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("sparktrain")):
        for name, member in vars(owner).items():
            if re.match("_|[gs]et[A-Z]", name) or not (isinstance(member, property) or inspect.isroutine(member)):
                continue
            if member.__doc__ or name in in_manual | OF_MODELS or getattr(member, "__isabstractmethod__", False):
                yield name, parameters(getattr(kind, name)) if callable(getattr(kind, name)) else None


def _attributes(kind, in_manual):
    section = re.search(r"^Attributes:\n((?: .*\n?)*)", inspect.cleandoc(kind.__doc__ or ""), re.M)
    listed = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", section[1] if section else "", re.M)))
    fields = () if kind is st.FittedModel else getattr(kind, "__dataclass_fields__", ())
    return [*listed, *(name for name in fields if name in in_manual)]


def surface():
    """Entries of a kind, a name, and what must stay true of it."""
    root = Path(st.__file__).parent.parent
    pages = [page.read_text() for page in root.glob("docs/*.md") if page.name != "reference.md"]
    in_manual = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", "".join(pages), re.S))))
    public = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module in MODULES
        for name in importlib.import_module(module).__all__
    }
    known = {thing: name for name, thing in public.items()}
    for name, thing in public.items():
        if thing is not st.FittedModel:  # Only a fit or ``load`` makes one.
            yield "call", name, parameters(thing)
        if not inspect.isclass(thing):
            continue
        builtin = {each: f"builtins.{each.__name__}" for each in thing.__mro__[:-1] if each.__module__ == "builtins"}
        if bases := [(known | builtin)[each] for each in thing.__mro__[1:] if each in known | builtin]:
            yield "bases", name, bases
        members = dict(_members(thing, in_manual))
        yield from (("call", f"{name}.{each}", written) for each, written in members.items() if written is not None)
        if values := {*_attributes(thing, in_manual), *(each for each in members if members[each] is None)}:
            yield "attributes", name, sorted(values)
    yield from (("params", name, params(name)) for name in ESTIMATORS)
    yield from (("flag", name, facts) for name, facts in flags().items())


if __name__ == "__main__":
    print("\n".join(map(json.dumps, surface())))
