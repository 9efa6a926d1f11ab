"""A source together with the config and tokenizer around it, reduced to a selection."""

from ckptcore import sources
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import OptionError, parsing
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.transforms.assets import with_assets, with_config
from ckptcore.transforms.select import select


def open_model(url: str, selection: str, assets: str | None = None) -> Checkpoint:
    """A selection of a checkpoint with its config, and no other transform."""
    url, inputs = urls.normalize(url), Inputs()
    source = sources.open_source(url, inputs)
    with parsing(f"The config of {url}"):
        return selected(source, selection, asset_folders(source, url, assets, inputs))


def asset_folders(
    source: Checkpoint, given: str, assets: str | None, inputs: Inputs, lora: str | None = None
) -> list[Folder]:
    """--assets, the adapter's folder, the checkpoint's, and up from there to the `given` one."""
    found = [source.url, urls.join(source.url, "huggingface"), sources.outer_folder(source.url)]
    while found[-1].startswith(urls.join(given, "")) and found[-1] != given:
        found.append(urls.parent(found[-1]))
    folders = [
        Folder(url, inputs) for url in dict.fromkeys([lora, *found]) if url and inputs.allows(url)
    ]
    if assets:
        folders.insert(0, Folder(urls.normalize(assets), inputs))
        if not folders[0].entries:
            raise OptionError(f"--assets {assets} is not a folder, or is empty.")
    return folders


def selected(source: Checkpoint, selection: str, folders: list[Folder]) -> Checkpoint:
    state = select(with_assets(source, folders), selection)
    return state if selection == "all" else with_config(state)
