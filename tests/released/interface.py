"""The public signatures, command-line flags and format names."""

import importlib
import inspect

from replaytool.cli import main
from replaytool.sources import FORMATS

# None stands for every name in the module's `__all__`.
MODULES = {
    "replaytool": None,
    "replaytool.compat.gymnasium": ["RecordEpisodes", "RecordVectorEpisodes"],
    "replaytool.compat.mushroom": ["RecordDataset"],
    "replaytool.compat.minerl.data": ["make", "DataPipeline", "BufferedBatchIter"],
    "replaytool.sources.base": None,
}
# Users get these from functions, and never build them.
RETURNED = {"Batches", "Episode", "Lanes", "Mixture", "Sequences", "Store", "Transitions", "Writer"}


def parameters(function):
    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        if isinstance(value, str) and " " in value:
            return "message"
        return "callable" if callable(value) else repr(value)

    signature = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in signature]


def signatures(modules=MODULES):
    """Each public function's and method's parameters. Properties and constants have none."""
    found = {}
    for module_name, names in modules.items():
        module = importlib.import_module(module_name)
        for name in names or module.__all__:
            item, path = getattr(module, name), f"{module_name}.{name}"
            is_class = inspect.isclass(item)
            is_function = is_class or inspect.isfunction(item)
            is_built = name in RETURNED or (is_class and issubclass(item, Exception))
            found[path] = [] if is_built or not is_function else parameters(item)
            own = [c for c in item.__mro__ if "replaytool" in c.__module__] if is_class else []
            for key in {key for base in own for key in vars(base) if not key.startswith("_")}:
                member = getattr(item, key)
                found[f"{path}.{key}"] = parameters(member) if callable(member) else []
    return found


def command_options():
    return {
        name: sorted(
            f"{spelling} flag={getattr(p, 'is_flag', False)} many={p.multiple or p.nargs == -1}"
            for p in command.params
            for spelling in p.opts
        )
        for name, command in main.commands.items()
    }


def record():
    return {"signatures": signatures(), "commands": command_options(), "formats": list(FORMATS)}
