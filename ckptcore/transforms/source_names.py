"""`--source-names FILE`: the user's own naming, for a trainer that ckptflow does not know."""

from ckptcore.checkpoint.config import Config
from ckptcore.containers.documents import read_typed
from ckptcore.errors import OptionError, some
from ckptcore.formats import registry
from ckptcore.formats.peft.keys import is_lora
from ckptcore.models.architecture import identify
from ckptcore.models.names.user_naming import UserNaming
from ckptcore.models.recognition import find_naming
from ckptcore.tensors.node import Tensors
from ckptcore.transforms.context import Context
from ckptcore.transforms.select import Selection


def apply_source_names(
    selection: Selection, config: Config, source: Selection | None, context: Context
) -> Tensors:
    """The selected tensors under transformers' names, as far as the file's rules reach.

    `source` is set for the job's other inputs. Those are translated only if they have its names.
    """
    url, tensors = context.options.source_names, selection.tensors
    if not url or (source and 2 * len(tensors.keys() & source.tensors.keys()) <= len(tensors)):
        return tensors
    selection.require_model()
    naming, architecture = UserNaming.parse(read_typed(url, context.inputs), url), identify(config)
    covered = [name for name in tensors if naming.covers(name)]
    if not covered and not naming.interleaved:
        if source or is_lora(tensors):
            return tensors
        raise OptionError(f"No rule of {url} matches a tensor. Names are like {some(tensors, 3)}.")
    translated = naming.translate(tensors, architecture)
    if source and translated.rearranged and translated.tensors.keys() == tensors.keys():
        raise OptionError(
            f"{url} changes rows and no names, so nothing shows which of the job's inputs need it.",
            "Export the source with --source-names first, and then merge that export.",
        )
    context.report.note(f"{len(covered)} tensors are named by {url}")
    if naming.interleaved is None and naming.renames_rotary_rows(translated, architecture):
        _ask_for_row_order(url, tensors, config, context)
    return translated.tensors


def _ask_for_row_order(url: str, tensors: Tensors, config: Config, context: Context) -> None:
    family = identify(config).family
    known, _ = find_naming(tensors, family, registry.namings(), None)
    cause = f"{url} does not say in which order the rows of q and k are, which no shape can show."
    remedy = (
        "Add `interleaved = true` to it if the trainer rotates neighbouring rows together, or "
        "`interleaved = false` if it rotates the two halves of a head, as transformers does."
    )
    variant = family.namings.get(known.name) if family and known else None
    if variant and variant.interleaved:  # a known trainer with these names has the other order
        raise OptionError(cause, remedy)
    context.report.warn(f"{cause} They are taken to be in transformers' order.", remedy)
