"""The folder that OLMo-core saves for each step.

- `model_and_optim/` is a DCP.
- `train/rank0.pt` and its siblings hold each rank's data loader and random state.
- `config.json` is the experiment's config, and not transformers'.
"""

import re

from ckptcore.storage import urls
from ckptcore.storage.folder import Folder

WEIGHTS = "model_and_optim"

_RANK_STATE = re.compile(r"rank[0-9]+\.pt")


def is_train_state(folder: Folder) -> bool:
    return urls.name(folder.url) == "train" and bool(folder.matches(_RANK_STATE))
