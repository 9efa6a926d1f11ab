"""The pickle of one rank's DTensor under FSDP2.

The attributes of a mesh and of a spec change with torch's version, and their constructors do not.
So the pickle calls the constructors.
"""

from ckptcore.containers.layout import TensorBytes
from ckptcore.containers.pickle.records import Global, Record
from ckptcore.containers.torchzip import torch_size
from ckptcore.tensors.boxes import Box, Region, chunk, row_major_strides
from ckptcore.tensors.node import Node

_PACKAGE = "torch.distributed.tensor"


def mesh_of(rank: int, ranks: int) -> Record:
    """verl's mesh, on the kind of device that the loading machine has."""
    accelerator = Record(Global("torch._C", "_get_accelerator"))
    device_type = Record(Global("__builtin__", "getattr"), (accelerator, "type"))
    kind = Global("torch.distributed.device_mesh", "DeviceMesh")
    keywords = {"mesh_dim_names": ("fsdp",), "_init_backend": False}
    make = Record(Global("functools", "partial"), (kind,), state=(kind, (), keywords, None))
    place = {"_coordinate_on_dim": [rank], "_flatten_mesh_list": tuple(range(ranks))}
    return Record(make, (device_type, list(range(ranks))), state=place)


def shard_of(name: str, node: Node, mesh: Record) -> Record:
    """The rows of a tensor that the mesh's rank holds."""
    (rank,), ranks = mesh.fields["_coordinate_on_dim"], len(mesh.fields["_flatten_mesh_list"])
    box = Box.whole(node.shape).along(0, *chunk(node.shape[0], ranks, rank))
    size, strides = torch_size(node.shape), row_major_strides(node.shape)
    dtype, kind = Global("torch", node.dtype.name), Global(_PACKAGE, "DTensor")
    placements = (Record(Global(_PACKAGE, "Shard"), (0,)),)
    meta = Record(Global(f"{_PACKAGE}._dtensor_spec", "TensorMeta"), (size, strides, dtype))
    spec = Record(
        Global(f"{_PACKAGE}._dtensor_spec", "DTensorSpec"),
        (mesh, placements, meta),
        state={"mesh": mesh, "placements": placements},
    )
    layout = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    device = Record(Global("torch", "device"), ("cpu",))
    return Record(
        Global("torch._tensor", "_rebuild_from_type_v2"),
        (
            Global("torch._utils", "_rebuild_wrapper_subclass"),
            kind,
            (kind, dtype, size, strides, 0, layout, device, False),
            (
                None,
                {"_local_tensor": TensorBytes(name, node.crop(box), Region(box)), "_spec": spec},
            ),
        ),
    )
