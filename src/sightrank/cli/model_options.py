"""The flags for `Reranker`'s options, which the commands that load a model share."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from sightrank._util.disk import get_user_cache_directory
from sightrank.cli.logs import Verbose
from sightrank.config import DEFAULT_MODEL, DTYPE_NAMES, READOUT_NAMES
from sightrank.reranker import Reranker

type ModelOptions = dict[str, Any]  # keyword arguments for Reranker


class _ModelOption(NamedTuple):
    value_type: Any
    help: str


_MODEL_OPTIONS = {
    "model": _ModelOption(
        str | None, f"A hub name or a directory. Default: {DEFAULT_MODEL}, or the server's only model."
    ),
    "effort": _ModelOption(
        str, "low never loads the VLM, medium runs it where it can change the top, and high on every contender."
    ),
    "readout": _ModelOption(str, f"One of {', '.join(READOUT_NAMES)}."),
    "server": _ModelOption(str | None, "The URL of your model server. Its key goes in SIGHTRANK_SERVER_KEY."),
    "adapter": _ModelOption(str | None, 'A directory from `tune`, or "none" for the untuned model.'),
    "encoders": _ModelOption(str, 'The small models: auto, none, or some of "text=NAME,picture=NAME,cross=none".'),
    "device": _ModelOption(str | None, "cpu, cuda or mps. Default: the fastest available."),
    "dtype": _ModelOption(str, f"One of {', '.join(DTYPE_NAMES)}."),
    "threads": _ModelOption(
        int | None, "The CPU threads of all engines. Default: what CPU affinity, cgroups and OMP_NUM_THREADS allow."
    ),
    "detail": _ModelOption(str, "The longest side of an image as the model sees it, in pixels."),
    "cache_dir": _ModelOption(
        Path | None, "The directory of the index and the cache. Default for search and tune: your cache directory."
    ),
    "calibration": _ModelOption(Path | None, "A file from `eval --fit`."),
    "vlm_depth": _ModelOption(int | None, "The maximum number of candidates in a list that the VLM sees."),
    "passes": _ModelOption(int | None, "choice: the maximum number of forward passes for one list."),
    "none_option": _ModelOption(bool, 'choice: also offer "none of these".'),
    "memory_gb": _ModelOption(
        float | None, "The cache's memory budget. Default: 1; 0.4 with a cache directory and in eval; more for Qwen."
    ),
    "disk_gb": _ModelOption(float, "The cache directory's budget."),
    "concurrency": _ModelOption(int, "The maximum number of simultaneous requests to the server."),
    "timeout": _ModelOption(float, "The timeout of a request to the server, in seconds."),
}


def add_model_options(command: Callable[..., None], omitted_names: Collection[str] = ()) -> Callable[..., None]:
    """Replace the command's first parameter, a `ModelOptions`, with flags, and add `--verbose`.

    Args:
        command: The command's function.
        omitted_names: The options that get neither a flag nor a key in the `ModelOptions`.
    """
    options = {name: option for name, option in _MODEL_OPTIONS.items() if name not in omitted_names}

    @wraps(command)
    def run_command(*, verbose: bool, **arguments: Any) -> None:
        model_options = {name: arguments.pop(name) for name in options}
        if model_options["detail"].isdecimal():
            model_options["detail"] = int(model_options["detail"])
        command(model_options, **arguments)

    parameters = list(inspect.signature(command).parameters.values())[1:]
    parameters.append(inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Verbose))
    reranker_parameters = inspect.signature(Reranker).parameters
    parameters += [
        _build_parameter(name, option, reranker_parameters[name].default) for name, option in options.items()
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def apply_default_cache_dir(model_options: ModelOptions) -> ModelOptions:
    """Return `model_options` with the user's cache directory as `cache_dir`, unless that is set."""
    return model_options | {"cache_dir": model_options["cache_dir"] or get_user_cache_directory()}


def format_flag(option_name: str) -> str:
    """Return the flag for one of `Reranker`'s options, such as --cache-dir for cache_dir."""
    return "--" + option_name.replace("_", "-")


def _build_parameter(name: str, option: _ModelOption, default: object) -> inspect.Parameter:
    flag = Option(format_flag(name), help=option.help, rich_help_panel="Model")
    annotation = Annotated[option.value_type, flag]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
