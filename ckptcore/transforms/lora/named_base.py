"""Finds the base of a trainer's own adapter from the run's settings, if `--base` is not given.

A path in the settings is followed only on the checkpoint's own store, and inside `--within`.
A Hub id is never downloaded unasked.
"""

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import OptionError
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder
from ckptcore.transforms.context import Context


def choose_base(checkpoint: Checkpoint, context: Context) -> str | None:
    """The model that the checkpoint's adapter is to be merged into. None if there is none."""
    options, named = context.options, checkpoint.settings.named_base
    keeps_adapter = options.to == "peft" or options.names == "stored"
    if options.base or keeps_adapter or options.selection != "model":
        return options.base
    if not (named and named.weights and context.is_export):  # `diff` compares the factors
        return None
    if url := locate(named.weights, checkpoint, context):
        return url
    raise OptionError(
        f"{checkpoint.url} is an adapter for {named.weights}, which was not found.",
        "Pass --base with that model to merge the adapter, or --to peft to export it alone.",
    )


def base_folders(checkpoint: Checkpoint, context: Context) -> list[Folder]:
    """The folders that may have the base's config and tokenizer, nearest first."""
    base, named = choose_base(checkpoint, context), checkpoint.settings.named_base
    folders = context.own_folders(base) if base else []
    if named and context.options.selection == "model":
        found = (locate(name, checkpoint, context) for name in (named.weights, named.release))
        folders += [Folder(url, context.inputs) for url in found if url]
    return list({folder.url: folder for folder in folders}.values())


def locate(name: str | None, checkpoint: Checkpoint, context: Context) -> str | None:
    """The folder that `name` means in the checkpoint's settings, if that folder is there."""
    named = checkpoint.settings.named_base
    if not (name and named):
        return None
    if not (name.startswith("/") or urls.protocol(name)):
        if not named.working_folder:  # our own working folder may have another model of that name
            return None
        name = urls.join(named.working_folder, name)
    if urls.origin(name) != urls.origin(checkpoint.url):
        return None
    url = urls.normalize(name)
    entry = context.inputs.stat(url) if context.inputs.allows(url) else None
    return url if entry and entry.is_folder else None
